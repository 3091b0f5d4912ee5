"""Any layout gives the same run as one process, and a rank holds only its share."""

import math
import random
import shutil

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
    start,
    trainer,
)


@pytest.mark.parametrize(
    ("ranks", "shape", "layout"),
    [
        pytest.param(2, DENSE, "", marks=quick),
        pytest.param(2, DENSE, "--tp 2", marks=quick),
        pytest.param(2, DENSE, "--pp 2", marks=quick),
        pytest.param(2, MOE, "--ep 2", marks=quick),
        (4, DENSE, "--tp 2"),
        (4, DENSE, "--pp 2 --schedule gpipe"),
        (4, DENSE, "--tp 2 --pp 2"),
        (4, MOE, "--ep 2"),
        (2, MOE, "--tp 2 --ep 2"),
        (4, MOE, "--pp 2 --ep 2"),
        (0, MOE, "--micro-batch-size 1"),
        (0, DENSE, "--micro-batch-size 2 --recompute --schedule interleaved"),
        (3, DENSE, "--pp 3"),  # uneven stages
        (4, DENSE, "--pp 4 --micro-batch-size 4"),  # fewer micro-batches than stages
        (4, f"{MOE} --moe-every 3", "--pp 4"),  # stages without experts
        (2, MOE, "--optimizer-instances 2"),
        (4, MOE, "--ep 2 --etp 2"),
        (4, DENSE, "--pp 2 --schedule interleaved"),
        (4, MOE, "--pp 2 --ep 2 --schedule zero-bubble --recompute"),
        (8, f"{MOE} --optimizer muon", "--tp 2 --ep 2 --etp 2"),
    ],
)
def test_a_layout_gives_the_same_run_as_one_process(out, ranks, shape, layout):
    assert all(line["grad_norm"] > 0.1 for line in metrics(calm(0, shape))), "clipping is idle"
    assert_same_run(run(ranks, out, shape, layout), calm(0, shape), 1e-9)


def test_four_axes_together_give_the_same_run_and_only_one_rank_talks(out):
    job = start(8, out, MOE, "--tp 2 --pp 2 --ep 2").succeeds()
    assert_same_run(out, calm(0, MOE), 1e-9)
    lines = job.output.splitlines()
    assert len(lines) == len(set(lines)) < 15, "more than one rank talks, or something warns"
    assert "warn" not in job.output.lower()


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
    run(8, out, MOE, "--tp 2 --pp 2 --ep 2 --dtype bfloat16")
    for line, exact in zip(metrics(out), metrics(calm(0, MOE)), strict=True):
        assert line["loss"] == pytest.approx(exact["loss"], rel=0.01)
        assert line["loss"] != pytest.approx(exact["loss"], rel=1e-9)
    tensors = checkpoint.read_tensors(checkpoint.latest(out))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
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
