#!/bin/bash
# Train on several nodes, across as many time limits and pre-emptions as it takes:
#
#   sbatch configs/slurm.sh OUT_DIR [train.py's flags]
#
# Submit from the repository, with torchrun on the PATH. All nodes must see OUT_DIR.
#
#SBATCH --job-name=nanoshard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
# Add your site's partition and GPUs. The signal must come early enough for a step and a save.
set -u
out=${1:?usage: sbatch configs/slurm.sh OUT_DIR [flags]}
shift

# This runs on each node. torchrun kills its ranks 30 s after a signal, so the warning goes round
# it, straight to them. It comes as SIGURG, which every other process of the job ignores.
on_each_node() {
    warned=false terminated=false
    trap 'warned=true' URG
    torchrun "$@" &
    launcher=$!
    trap 'terminated=true; kill -TERM "$launcher"' TERM
    while kill -0 "$launcher" 2>/dev/null; do
        if $warned; then pkill -USR1 -P "$launcher"; fi  # again and again: they may be restarting
        sleep 0.5
    done
    if $terminated; then return 75; fi
    wait "$launcher"
}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-180}  # for a pre-emption

# After the warning, wait for the save for as long as still leaves time to requeue.
deadline= cancelled=false
trap 'deadline=$((SECONDS + ${SAVE_SECONDS:-170})); scancel --signal=URG "$SLURM_JOB_ID"' USR1
trap 'deadline= cancelled=true' TERM  # Slurm has decided what becomes of the job

# The other launchers wait ten minutes for the head node, where torchrun would wait one.
head_node=${HEAD_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
srun bash -c "$(declare -f on_each_node); on_each_node \"\$@\"" on_each_node \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${PORT:-29400}" \
    --rdzv-conf read_timeout=600 --max-restarts 3 train.py --out-dir "$out" "$@" &
launchers=$!
while kill -0 "$launchers" 2>/dev/null && [ "$SECONDS" -le "${deadline:-$SECONDS}" ]; do
    sleep 0.5
done

# A pre-emption with a GraceTime signals the tasks and not this shell. To exit would end the job.
code=
if ! kill -0 "$launchers" 2>/dev/null; then wait "$launchers"; code=$?; fi
if [ "$code" = 75 ] && ! $cancelled; then deadline=$SECONDS; fi

state=$(grep -so '"state": "[a-z]*"' "$out/status.json" | cut -d '"' -f 4)
if [ -n "$deadline" ] && [ "$state" != finished ] && [ "$state" != failed ]; then
    scontrol requeue "$SLURM_JOB_ID"
elif [ -n "$code" ]; then
    exit "$code"
else
    wait "$launchers"
fi
