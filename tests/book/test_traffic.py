"""Each axis moves the bytes of its formula in docs/performance.md, as all three tools count."""

import json
import re
from collections import Counter

import pytest

from harness import MOE, TINY, Share, n_parameters, plan, planned, quick, words

SHAPE = "--n-layer 2 --n-kv-head 2"
N, L, D, K, V = 8 * 8, 2, 16, 8, 259  # tokens, layers, width, the keys' width, vocabulary
P = n_parameters(plan(TINY, SHAPE).shape)
NORMS = (2 * L + 1) * D

FORMULAS = [  # elements of 8 bytes
    pytest.param(2, "", {"dp": 2 * P}, marks=quick),
    (3, "--optimizer-instances 3", {"dp": 2 * 2 * P}),
    (2, "--shard-weights --micro-batch-size 2", {"dp": 2 * (3 * P - 2 * V * D - D) + V * D}),
    (4, "--cp 4", {"cp": 4 * 3 * L * N * K, "dp": 2 * 3 * P}),
    (2, "--tp 2", {"tp": (8 * L + 4) * N * D + 4 * 2 * N, "dp": 2 * NORMS}),
    (2, "--pp 2 --tie-embeddings", {"pp": 2 * N * D, "tied": 2 * V * D}),
    (2, "--pp 2 --n-layer 4 --schedule interleaved", {"pp": 3 * 2 * N * D}),
    # With every expert chosen, exactly half of a token's 4 copies leave. Each rank sends 2 counts.
    (2, f"{MOE} --moe-top-k 4 --ep 2", {"ep": 4 * L * 4 * N * D // 2 + L * 2 * 2}),
    (4, "--tp 2 --pp 2 --schedule zero-bubble --recompute --optimizer muon", {}),
    (4, "--n-expert 2 --moe-every 2 --tp 2 --ep 2 --etp 2 --shard-weights", {}),
]


def verified(ranks, *flags):
    output = Share(ranks, words(TINY, SHAPE, *flags), entry="tools.verify").succeeds().output
    sizes = re.findall(r"(\w+) ([\d,]*\d)", re.search("bytes sent.*: (.*)", output)[1])
    return {axis: int(size.replace(",", "")) for axis, size in sizes}


def traced(ranks, out, *flags):
    """By axis, and by kind of call."""
    Share(ranks, words(TINY, SHAPE, ["--out-dir", out], *flags), entry="tools.trace").succeeds()
    file, by_call = json.loads((out / "trace.json").read_text()), Counter()
    for event in file["traceEvents"]:
        by_call[event["name"]] += event["args"]["bytes"] if event["ph"] == "b" else 0
    return {axis: its["bytes"] for axis, its in file["otherData"]["axes"].items()}, by_call


@pytest.mark.parametrize(("ranks", "flags", "elements"), FORMULAS)
def test_an_axis_moves_the_bytes_of_its_formula(out, ranks, flags, elements):
    moved = verified(ranks, flags)
    assert {axis: moved[axis] / 8 for axis in elements} == pytest.approx(elements, rel=1e-3)
    assert planned(TINY, SHAPE, flags, f"--ranks {ranks}")[0]["bytes_per_step"] == moved
    if flags in ("--tp 2", "--pp 2 --tie-embeddings", f"{MOE} --moe-top-k 4 --ep 2"):
        assert traced(ranks, out, flags)[0] == moved


def test_matrices_are_gathered_in_two_bytes_and_gradients_summed_in_four(out):
    matrices = P - NORMS - V * D  # the embedding is looked up
    _, moved = traced(2, out, "--dtype bfloat16")
    assert moved["dp all_gather"] == 2 * matrices + 4 * (P - matrices)
    assert moved["dp reduce_scatter"] == 4 * P
    _, sharded = traced(2, out, "--dtype bfloat16 --shard-weights")
    head = 2 * V * D + 4 * D  # it stays for its backward pass
    assert sharded["dp all_gather"] == 2 * moved["dp all_gather"] - head


def test_exact_sums_send_eight_bytes_and_gather_four():
    moved = verified(3, "--bitwise --dtype float32")
    assert 1 <= moved["dp"] / (2 * 12 * P) < 1.08  # each bucket is padded
    assert planned(TINY, SHAPE, "--bitwise --dtype float32 --ranks 3")[0]["bytes_per_step"] == moved
