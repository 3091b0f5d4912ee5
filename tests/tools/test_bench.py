"""The benchmark's contenders run. How quickly is not looked at."""

import json

import pytest

from harness import ROOT, TINY, Share, quick, soak, words
from support.flags import parse_flags
from tools.bench._comparisons import COMPARISONS, ON_A_GPU
from tools.bench._contenders import NanoGPT


@quick
def test_train_py_knows_every_flag_of_every_comparison(monkeypatch):
    monkeypatch.chdir(ROOT)
    for row in (COMPARISONS | ON_A_GPU).values():
        for contender in row.values():
            if not isinstance(contender, NanoGPT):
                assert parse_flags(contender.flags.split())


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [
        (0, "documents"),
        (0, "head"),
        (0, "head-bare"),
        *(pytest.param(2, kind, marks=soak) for kind in ("ddp", "fsdp", "dtensor", "pipelining")),
    ],
)
def test_a_worker_reports_its_time_and_its_memory(ranks, kind):
    flags = words([kind], TINY, "--n-layer 2 --dtype float32 --micro-batch-size 2 --stop-after 3")
    job = Share(ranks, flags, entry="tools.bench._worker").succeeds()
    (report,) = (json.loads(line) for line in job.output.splitlines() if line.startswith("{"))
    assert report["seconds"] > 0 and report["tensors_mb"] > 0


@quick
def test_nanogpts_time_is_its_quickest_step_after_two_for_warming_up(tmp_path):
    steps = enumerate([1.0, 2.0, 40.0, 30.0, 50.0])
    log = "\n".join(f"iter {n}: loss 2.5000, time {ms:.2f}ms, mfu 0.00%" for n, ms in steps)
    (tmp_path / "train.py").write_text(f"print({log!r})")
    assert NanoGPT("").run(tmp_path / "out", tmp_path) == {"seconds": 0.03}
