"""Any layout gives the same run as one process, and a rank holds only its share."""

import math
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import checkpoint
import model
import parallel
from harness import (
    AS_ON_A_GPU,
    DENSE,
    MOE,
    ODD,
    ODD_BFLOAT16,
    ODD_FLOAT32,
    SCRATCH,
    TINY,
    assert_same_run,
    calm,
    mesh_of,
    metrics,
    n_parameters,
    on_meta,
    plan,
    quick,
    run,
    soak,
    start,
    trainer,
    write_chat,
)
from tools._common import collectives

SMALL, QWEN = "--n-layer 2 --steps 4", "--qk-norm --qkv-bias --head-dim 6"
MUON = f"{MOE} {SMALL} {QWEN} --optimizer muon"
LARGE_MATMULS = f"{ODD} --n-layer 1 --n-embd 256 --ffn-hidden 2050 --seq-len 256 --steps 2"
# Answers of every length, so that ranks and micro-batches have unequal numbers of scored tokens.
CHAT = write_chat(SCRATCH / "uneven/train.npy", [2, 15, 3, 3, 9, 16, 2, 2, 7] * 9, seq_len=16)
CHAT = f"{MOE} {SMALL} --seq-len 16 --data {CHAT}"

LAYOUTS = [  # ranks, the model, and what only the layout has
    pytest.param(2, DENSE, "", marks=quick),
    pytest.param(2, DENSE, "--tp 2", marks=quick),
    pytest.param(2, DENSE, "--pp 2", marks=quick),
    pytest.param(2, f"{DENSE} {QWEN}", "--cp 2", marks=quick),
    pytest.param(2, DENSE, "--shard-weights --micro-batch-size 2", marks=quick),
    pytest.param(2, MOE, "--ep 2", marks=quick),
    (0, MOE, "--micro-batch-size 1"),
    (0, DENSE, "--micro-batch-size 2 --recompute --schedule interleaved"),
    (0, MUON, "--shard-weights --recompute"),
    (2, MOE, "--optimizer-instances 2"),
    (2, MOE, "--tp 2 --ep 2"),
    (4, MUON, "--ep 2 --etp 2"),
    (3, f"{SMALL} --seq-len 12 --optimizer muon", "--cp 3 --shard-weights"),
    # Pipelines: uneven stages, fewer micro-batches than stages, and stages without experts.
    (3, DENSE, "--pp 3"),
    (4, DENSE, "--pp 4 --micro-batch-size 4"),
    (4, f"{MOE} --moe-every 3", "--pp 4"),
    pytest.param(4, DENSE, "--pp 2 --schedule gpipe", marks=soak),
    (4, DENSE, "--pp 2 --schedule interleaved --shard-weights --recompute"),
    (4, MOE, "--pp 2 --ep 2 --optimizer-instances 2 --schedule zero-bubble --recompute"),
    # Replicas that do not divide the batch, and one that has no micro-batch at all.
    pytest.param(3, MOE, "", marks=quick),
    (3, MOE, "--micro-batch-size 4 --shard-weights"),
    (4, DENSE, "--pp 2 --schedule interleaved --micro-batch-size 8"),
    (6, f"{SMALL} --n-expert 3 --moe-top-k 1", "--tp 2 --ep 3 --recompute"),
    pytest.param(6, f"{DENSE} {SMALL}", "--cp 2 --optimizer-instances 3", marks=soak),
    # Many axes at once.
    (8, MUON, "--cp 2 --tp 2 --ep 4 --etp 2 --recompute"),
    pytest.param(
        8, f"{DENSE} {SMALL}", "--cp 2 --pp 2 --shard-weights --optimizer-instances 2", marks=soak
    ),
    pytest.param(
        16, f"{MUON} --tie-embeddings", "--tp 2 --cp 2 --pp 2 --ep 2 --shard-weights", marks=soak
    ),
    # A loss mask.
    pytest.param(4, CHAT, "--ep 4 --shard-weights --micro-batch-size 1", marks=soak),
    (4, CHAT, "--tp 2 --pp 2 --ep 2 --micro-batch-size 1 --schedule zero-bubble"),
    (4, CHAT, "--cp 2 --tp 2 --ep 2 --micro-batch-size 2 --recompute"),
    # The same bits.
    pytest.param(3, ODD_BFLOAT16, "", marks=quick),
    (4, ODD_BFLOAT16, "--pp 2 --ep 2 --schedule zero-bubble --recompute --shard-weights"),
    pytest.param(4, ODD_BFLOAT16, "--ep 4 --optimizer-instances 2", marks=soak),
    pytest.param(3, f"{ODD_BFLOAT16} --seq-len 64", "--recompute", marks=soak),
    pytest.param(3, f"{LARGE_MATMULS} --dtype float32", "--shard-weights", marks=soak),
    pytest.param(6, ODD_FLOAT32, "--pp 2 --schedule gpipe --optimizer-instances 3", marks=soak),
    (4, ODD_FLOAT32, "--ep 2 --shard-weights --optimizer-instances 2"),
]

# Every call is recorded, for the replay under NCCL's rules.
RECORDED = """
import pickle
from tools._common import collectives
recording = collectives.recording()
record = recording.__enter__()
at_exit(lambda: pickle.dump(record, open(f"{OUT}.{RANK}", "wb", buffering=0)))
"""


@pytest.mark.parametrize(
    ("ranks", "shape", "layout"), LAYOUTS, ids=lambda x: str(x).replace(str(SCRATCH), "")
)
def test_a_layout_gives_the_same_run_as_one_process_and_would_not_hang(out, ranks, shape, layout):
    """Every other row has the collectives that GPUs use."""
    patch = f"OUT = {str(out)!r}{RECORDED}" + AS_ON_A_GPU * (len(layout) % 2)
    job = start(ranks, out, shape, layout, patch=patch).succeeds()
    assert all(line["grad_norm"] > 0.1 for line in metrics(calm(0, shape))), "clipping is idle"
    assert_same_run(out, calm(0, shape), 0 if "--bitwise" in shape else 1e-9)
    records = [pickle.loads(Path(f"{out}.{rank}").read_bytes()) for rank in range(ranks)]
    assert collectives.replay(records) is None and all(records)
    lines = job.output.splitlines()
    assert len(lines) == len(set(lines)), "more than one rank talks"


def test_ranks_whose_experts_get_no_token_keep_in_step(out, tmp_path):
    patch = """
        def lowest(probs, k):
            chosen = torch.arange(k).expand(len(probs), k).contiguous()
            return probs.gather(1, chosen), chosen
        torch.Tensor.topk = lowest
    """
    alone = run(0, tmp_path / "alone", MOE, patch=patch)
    assert {line["expert_load"] for line in metrics(alone)} == {2.0}  # two of four get everything
    assert_same_run(run(4, out, MOE, "--ep 4", patch=patch), alone, 1e-9)


def test_the_collectives_that_gpus_use_give_the_same_run(out):
    patch = f"{AS_ON_A_GPU}\nbefore(dist, 'all_to_all_single', fail(AssertionError('as on a CPU')))"
    assert_same_run(run(4, out, DENSE, "--tp 2", patch=patch), calm(0, DENSE), 1e-9)


def test_bfloat16_stays_within_one_percent_and_keeps_its_state_in_float32(out):
    run(4, out, MOE, "--tp 2 --pp 2 --ep 2 --dtype bfloat16")
    for line, exact in zip(metrics(out), metrics(calm(0, MOE)), strict=True):
        assert line["loss"] == pytest.approx(exact["loss"], rel=0.01)
        assert line["loss"] != pytest.approx(exact["loss"], rel=1e-9)
    tensors = checkpoint.read_tensors(checkpoint.latest(out))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@soak  # test_sharding.py compiles a dense model
def test_compiling_changes_neither_the_run_nor_the_saved_names(out):
    run(2, out, MOE, "--tp 2 --ep 2 --schedule zero-bubble --recompute --compile")
    assert_same_run(out, calm(0, MOE), 1e-9)


@quick
@pytest.mark.parametrize("seed", range(12))
def test_the_shares_of_any_layout_cover_the_model_once_and_evenly(seed):
    rng = random.Random(seed)
    tp, pp, dp = rng.choice([1, 2, 4]), rng.randint(1, 3), rng.choice([1, 2, 3, 4])
    ep, etp = rng.choice([(e, t) for e in (1, 2, 4) for t in (1, 2) if dp * tp % (e * t) == 0])
    shape = model.ModelConfig(rng.randint(5, 99), 5, 4, 4, 16, 24, seed % 2 == 0, 4, 2, 2)
    covered, totals = {}, []
    for rank in range(tp * pp * dp):
        mesh = mesh_of(rank, tp * pp * dp, tp=tp, pp=pp, ep=ep, etp=etp)
        layers = model.Transformer(shape, 8, mesh).layers
        buckets = parallel.DataParallel(layers, torch.float32, False, parallel.Bucket).buckets
        shares = [share for b in buckets if b.copies.rank == 0 for share in b.shares]
        totals.append(sum(len(share.weights) for b in buckets for share in b.shares))
        for shard, first, weights, _ in shares:
            counts = covered.setdefault(shard.name, np.zeros(math.prod(shard.shape)))
            counts[first : first + len(weights)] += 1
    assert all((counts == 1).all() for counts in covered.values())
    assert sum(map(len, covered.values())) == n_parameters(shape)
    for stage in np.reshape(totals, (pp, -1)):  # optimizer state within 10% of an even share
        assert stage.max() <= 1.1 * stage.mean()


@quick
@pytest.mark.parametrize("instances", [1, 2, 4])
def test_optimizer_state_per_rank_is_instances_over_dp_of_the_total(instances):
    the_plan = plan(TINY, f"--optimizer-instances {instances}", world=4)
    for rank in range(4):
        state = on_meta(the_plan, rank, 4).optimizer.state
        held = sum(tensor.numel() for moments in state.values() for tensor in moments.values())
        assert held == pytest.approx(2 * n_parameters(the_plan.shape) * instances / 4, rel=0.01)


@quick
def test_recomputing_keeps_far_fewer_activations():
    def peak(flags):
        alive, sizes = {}, []

        class Saved:
            def __init__(self, tensor):
                self.tensor, alive[id(self)] = tensor.detach(), tensor.nbytes
                sizes.append(sum(alive.values()))

            def __del__(self):
                del alive[id(self)]

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            trainer("--n-layer 8", flags).step()
        return max(sizes)

    assert peak("--recompute") < peak("") / 4
