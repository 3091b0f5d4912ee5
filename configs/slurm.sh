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
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
# Add your site's partition and GPUs. The signal must come early enough for a step and a save.
set -u
out=${1:?usage: sbatch configs/slurm.sh OUT_DIR [flags]}
shift

# Slurm's warning becomes a SIGTERM to each launcher, which passes it to its ranks.
warned=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

head_node=${HEAD_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${PORT:-29400}" \
    --max-restarts 3 train.py --out-dir "$out" "$@" &
launchers=$!
while kill -0 "$launchers" 2>/dev/null; do wait "$launchers"; code=$?; done

# A launcher that got a signal exits 1 even when every rank saved. Only status.json can tell.
state=$(grep -o '"state": "[a-z]*"' "$out/status.json" | cut -d '"' -f 4)
if $warned && [ "$state" = stopped ]; then
    scontrol requeue "$SLURM_JOB_ID"
elif $warned && [ "$state" = finished ]; then
    exit 0
else
    exit "${code:-1}"
fi
