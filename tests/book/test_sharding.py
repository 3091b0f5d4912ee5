"""Context parallelism and sharded weights: the work and the memory that they promise."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import model
import parallel
from harness import (
    DENSE,
    ROOT,
    TINY,
    assert_same_run,
    calm,
    metrics,
    n_parameters,
    plan,
    quick,
    run,
    soak,
)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_whole_blocks_compile_once_and_without_a_break_under_sharded_weights(out):
    patch = """
        from torch._dynamo.utils import counters
        def count():
            # A block in training and in evaluation, the last norm likewise, and the loss's pieces.
            assert not counters["graph_break"] and 0 < counters["stats"]["unique_graphs"] <= 7
        at_exit(count)
    """
    run(0, out, DENSE, "--shard-weights --compile", patch=patch)  # test_gpu_paths.py: 2 ranks
    assert_same_run(out, calm(0, DENSE), 1e-9)


def test_a_released_checkpoint_resumes_with_both(out):
    fixture = ROOT / "tests/fixtures/format_1"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    run(2, out, expected["flags"], "--cp 2 --shard-weights")
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


@quick
@pytest.mark.parametrize(("n", "m"), [(1, 7), (3, 7), (7, 7), (600, 1500)])
def test_attention_of_the_last_positions_is_the_end_of_the_whole(n, m):
    q, k, v = (torch.randn(1, heads, m, 8, dtype=torch.float64) for heads in (4, 2, 2))
    whole = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(model.causal_attention(q[:, :, -n:], k, v), whole[:, :, -n:])


@quick
@pytest.mark.parametrize(("n", "m"), [(64, 64), (192, 192), (128, 320), (50, 50), (576, 576)])
@pytest.mark.parametrize(("kv_heads", "offset"), [(4, 0), (2, 0), (2, 30)])
def test_bfloat16_attention_and_its_gradients_are_close_to_float64(n, m, kv_heads, offset):
    """A bias can give the keys a large offset, which scores in bfloat16 would not survive."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, m, 16).bfloat16() for heads in (4, kv_heads, kv_heads))
    inputs, dy = (q[:, :, -n:], k + offset, v), torch.randn(2, 4, n, 16).bfloat16()

    def results(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        y = model.causal_attention(*leaves)
        return y, *torch.autograd.grad(y, leaves, dy.to(dtype))

    pairs = zip(results(torch.bfloat16), results(torch.float64), strict=True)
    y, dq, dk, dv = ((ours - exact).norm() / exact.norm() for ours, exact in pairs)
    assert max(y, dk, dv) < 0.01
    assert dq < 0.01 + offset / 300  # the offset multiplies the rounding of the scores' gradient


@quick
def test_bfloat16_attention_keeps_no_scores_of_a_long_context():
    q = torch.randn(1, 1, 1024, 8).bfloat16().requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        model.causal_attention(q, q, q)
    assert 0 < sum(kept) < 5 * q.numel()


@quick
@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_every_cp_rank_has_the_same_attention_work(monkeypatch, size):
    work, x = [], torch.zeros(1, 1, 48 // size, 2)
    monkeypatch.setattr(parallel.Group, "start_all_gather", lambda *_: parallel.Work())
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, v, *_, **__: count(q, k) or q
    )

    def count(q, k):
        work[-1] += q.shape[2] * k.shape[2]

    groups = [parallel.Group("cp", rank, size) for rank in range(size)]
    for cp in groups:
        work.append(0)
        parallel.context_parallel_attention(x, x, x, cp, model.causal_attention)
    assert len(set(work)) == 1 and 0 < sum(work) <= 48 * 48 * (1 + 1 / (2 * size)) / 2
    assert sorted(p for cp in groups for piece in parallel.zigzag(48, cp) for p in piece) == [
        *range(48)
    ]


@quick
def test_float32_attention_off_the_cpu_gets_no_grouped_heads(monkeypatch):
    calls = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append((a, k)))
    for dtype in torch.float32, torch.bfloat16:
        q, k = (torch.empty(1, heads, 4, 8, dtype=dtype, device="meta") for heads in (4, 2))
        model.causal_attention(q, k, k)
    assert [(a[1].shape[1], k["enable_gqa"]) for a, k in calls] == [(4, False), (2, True)]


def peak_tensors(tmp_path, ranks, flags):
    """On the fullest rank: the peak from building to the end of a step, what stays, and the peak
    of one step above that."""
    patch = f"""
        from tools._common import tensor_counter
        step = train.Trainer.step
        counting = tensor_counter.counting("cpu")
        memories = []
        before(train.Trainer, "__init__", lambda *_: memories.append(counting.__enter__()))
        def measured(trainer, *args):
            (memory,) = memories
            earlier, resting, memory.peak = memory.peak, memory.live, memory.live
            result = step(trainer, *args)
            peaks = max(earlier, memory.peak), resting, memory.peak - resting
            json.dump(peaks, open({str(tmp_path)!r} + f"/peak{{RANK}}", "w"))
            return result
        train.Trainer.step = measured
    """
    run(ranks, tmp_path / f"out{ranks}", "--dtype float32 --eval-tokens 8", flags, patch=patch)
    each = [json.loads((tmp_path / f"peak{rank}").read_text()) for rank in range(ranks)]
    return [max(numbers) for numbers in zip(*each, strict=True)]


@pytest.mark.parametrize(
    "more",
    ["", pytest.param("--schedule zero-bubble --dtype bfloat16 --optimizer muon", marks=soak)],
)
def test_sharded_weights_peak_at_a_share_and_three_layers(tmp_path, more):
    shape = "--n-layer 12 --n-embd 128 --ffn-hidden 256 --seq-len 2 --micro-batch-size 1"
    flags = f"{shape} {more} --shard-weights --stop-after"
    whole = 16 * n_parameters(plan(TINY, shape).shape)  # weights, gradients, two moments
    layer = 16 * 128 * (4 * 128 + 3 * 256)
    for step in 1, 2:  # from new weights, and from a checkpoint
        peak, resting, _ = peak_tensors(tmp_path, 4, f"{flags} {step}")
        assert resting <= 1.01 * whole / 4 and resting + layer / 2 < peak <= whole / 4 + 2.5 * layer


def test_four_cp_ranks_each_hold_under_two_fifths_of_the_activations(tmp_path):
    flags = "--n-layer 2 --n-embd 32 --n-kv-head 1 --ffn-hidden 96 --seq-len 4096 --steps 1"
    (tmp_path / "long.txt").write_text("0123456789" * 5000)
    flags += f" --global-batch-size 1 --data {tmp_path / 'long.txt'}"
    alone, split = (peak_tensors(tmp_path, n, f"{flags} --cp {n}")[2] for n in (1, 4))
    assert 0.2 * alone < split < 0.4 * alone


def test_the_gpus_causal_mask_reserves_no_memory():
    mask = model._lower_right_mask(2**16, 2**17)
    assert (mask.seq_len_q, mask.seq_len_kv) == (2**16, 2**17)
    assert mask.untyped_storage().nbytes() < 100
