"""The paths that float64 never reaches: bfloat16, fused attention, --compile and sampling.

`make test-gpu` runs them after test_e2e.py, and `make test-gpu DEVICE=cpu` rehearses that.
"""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import test_e2e
from model import ModelConfig, Transformer
from parallel import Mesh
from support import fast_paths
from test_e2e import DENSE, DEVICE, EXPERTS, MANY_AXES, ROOT, metrics, visible_devices
from tools import sample

pytestmark = pytest.mark.tuned
runs, shared_runs = test_e2e.runs, test_e2e.shared_runs  # fixtures

# Heads that flash attention takes, and a vocabulary of more than one of the loss's blocks.
SIZE = "--n-layer 2 --n-embd 128 --ffn-hidden 128 --seq-len 64 --vocab-size 8200 --lr 0.002"
BFLOAT16 = f"{SIZE} --dtype bfloat16"
MUON = f"{EXPERTS} --optimizer muon"


def assert_close_run(out, expected):
    """bfloat16 has 8 bits, and a token near a tie may go to another expert."""
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        assert line.keys() == wanted.keys()
        for name, tolerance in ("loss", 0.005), ("val_loss", 0.005), ("grad_norm", 0.05):
            if name in wanted:
                assert line[name] == pytest.approx(wanted[name], rel=tolerance), line


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", [DENSE, MUON], ids=["dense", "experts"])
def test_a_fast_dtype_follows_float64(runs, model, dtype):
    fast = runs.undisturbed(1, model, SIZE, f"--dtype {dtype}")
    exact = runs.undisturbed(1, model, SIZE)
    assert_close_run(fast, exact)
    assert metrics(fast)[0]["loss"] != pytest.approx(metrics(exact)[0]["loss"], rel=1e-12)


@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        pytest.param(1, DENSE, "", id="dense"),
        pytest.param(1, MUON, "", id="experts"),
        pytest.param(2, DENSE, "--shard-weights", id="sharded-weights"),
        pytest.param(2, DENSE, "--tp 2", id="tp"),
        pytest.param(1, DENSE, "--schedule zero-bubble", id="zero-bubble"),
    ],
)
def test_compiled_bfloat16_follows_float64(runs, ranks, model, layout):
    compiled = runs.undisturbed(ranks, model, BFLOAT16, layout, "--compile")
    assert_close_run(compiled, runs.undisturbed(1, model, SIZE))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, f"{DENSE} --micro-batch-size 2 --recompute", id="one-rank"),
        pytest.param(2, f"{DENSE} --shard-weights", id="sharded-weights"),
        pytest.param(2, f"{DENSE} --tp 2", id="tp"),
        pytest.param(2, f"{DENSE} --cp 2 --seq-len 256 --vocab-size 512", id="cp"),
        pytest.param(2, f"{DENSE} --pp 2 --schedule zero-bubble", id="pp"),
        pytest.param(2, f"{EXPERTS} --ep 2", id="ep"),
        pytest.param(4, f"{DENSE} --tp 2 --cp 2", id="tp-cp"),
        pytest.param(8, f"{EXPERTS} {MANY_AXES}", id="dp-tp-pp-ep"),
    ],
)
def test_verify_passes_in_bfloat16(runs, out, ranks, flags):
    launcher = runs.torchrun(ranks, out, BFLOAT16, flags, script=["-m", "tools.verify"]).succeeds()
    assert "bfloat16" in launcher.log.read_text()


def test_compiled_documents_follow_float64(runs, tmp_path):
    """GPT-2's tokens, in documents of about 10."""
    data = tmp_path / "tokens"
    data.mkdir()
    generator = np.random.default_rng(0)
    for name in "train.bin", "val.bin":
        tokens = generator.integers(0, 10, 9000, dtype=np.uint16)
        np.where(tokens == 0, 50256, tokens).astype(np.uint16).tofile(data / name)
    packed = test_e2e.Runs(tmp_path)
    packed.text = data
    packed.launchers = runs.launchers  # which the fixture ends
    flags = "--mask-documents --vocab-size 50304 --global-batch-size 2"
    compiled = packed.undisturbed(1, DENSE, BFLOAT16, flags, "--compile")
    assert_close_run(compiled, packed.undisturbed(1, DENSE, SIZE, flags))


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU has cuDNN")
def test_cudnns_attention_passes_its_check():
    shape = ModelConfig(256, 1, 4, 2, 256, 64)
    net = Transformer(shape, 256, Mesh(torch.device(DEVICE)), torch.bfloat16)
    assert fast_paths._cudnn_agrees(net)


def test_a_bfloat16_run_resumes(runs, out):
    runs.torchrun(1, out, MUON, BFLOAT16, "--stop-after 3").succeeds()
    runs.torchrun(1, out, MUON, BFLOAT16).succeeds()
    assert_close_run(out, runs.undisturbed(1, MUON, SIZE, "--dtype bfloat16"))


@pytest.mark.parametrize("model", [DENSE, MUON], ids=["dense", "experts"])
def test_sampling_says_what_was_learned(runs, model):
    lesson = "--vocab-size 256 --steps 80 --lr 0.005 --eval-every 0"
    out = runs.undisturbed(1, model, BFLOAT16, lesson)

    flags = ["--prompt", "12 squ", "--temperature", "0", "--max-tokens", "8"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": visible_devices(1, machines=1)[0]}
    command = [sys.executable, "-m", "tools.sample", out, *flags]
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True) == "12 squared is \n"

    net, prompt = sample.load_model(out, DEVICE), list(b"12 squ")
    assert bytes(itertools.islice(sample.generate(net, prompt, 256, 0, 0, 0), 8)) == b"ared is "
    here = net(torch.tensor([prompt], device=DEVICE)).cpu()
    assert torch.allclose(here, sample.load_model(out)(torch.tensor([prompt])), atol=0.05)


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--compile"), (2, "--pp 2")])
def test_a_trace_has_the_devices_passes_in_order(runs, out, ranks, flags):
    runs.torchrun(ranks, out, DENSE, BFLOAT16, flags, script=["-m", "tools.trace"]).succeeds()
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    passes = [event for event in events if event["name"] in ("F0", "B0")]
    passes.sort(key=lambda event: event["ts"])
    there = [("F0", rank) for rank in range(ranks)]
    back = [("B0", rank) for rank in reversed(range(ranks))]
    assert [(event["name"], event["pid"]) for event in passes] == there + back
    assert all(event["dur"] > 0 for event in passes)
