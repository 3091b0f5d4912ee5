"""tools.plan against real runs, and its search."""

import json
import re
import shlex
import sys

import pytest
import torch

import checkpoint
import model
import support
from harness import (
    ROOT,
    TINY,
    Share,
    edited,
    n_parameters,
    planned,
    quick,
    start,
    tool,
    trainer,
    words,
)
from tools import plan as planner
from tools._common.tensor_counter import counting
from tools.plan import _dry_run, _guess

# With two experts and two choices the load is even, whatever the router does.
EXPERTS = "--n-expert 2"
LAYOUTS = [
    "",
    "--optimizer-instances 2 --optimizer muon",
    "--shard-weights --micro-batch-size 1",
    "--shard-weights --optimizer-instances 2 --recompute --tie-embeddings",
    "--tp 2 --qk-norm",
    "--tp 2 --cp 2 --optimizer muon",
    "--cp 4 --n-kv-head 2",
    "--pp 4 --tie-embeddings",
    "--pp 2 --tp 2 --schedule gpipe",
    "--pp 2 --cp 2 --schedule interleaved --shard-weights",
    "--pp 2 --tp 2 --schedule zero-bubble --recompute",
    f"{EXPERTS} --ep 2",
    f"{EXPERTS} --ep 2 --etp 2 --tp 2 --moe-every 2",
    "--tp 2 --pp 2 --dtype bfloat16 --n-layer 2 --global-batch-size 2",
    "--bitwise --n-layer 2 --global-batch-size 6",
    "--bitwise --n-layer 2 --global-batch-size 6 --shard-weights",
]
WIDE = f"{TINY} --n-embd 64 --ffn-hidden 192 --seq-len 64 --vocab-size 1201 --dtype float32"


MEASURE = """
import datetime
from tools._common import tensor_counter

support.rendezvous.connect(240)
peaks = []
for flags in RUNS:
    plan = support.settings.resolve(support.flags.parse_flags(flags.split()), 4)
    mesh = support.hardware.start_mesh(plan.cfg)
    with tensor_counter.counting("cpu") as memory:
        trainer = train.Trainer(*plan, mesh)
        trainer.model.initialize(0, 0.02)
        trainer.step()
    peaks.append(memory.peak)
with open(f"{FOLDER}/{RANK}.json", "w") as file:
    json.dump(peaks, file)
dist.barrier()
os._exit(0)
"""


def real_peaks(runs, folder, source=None):
    """For each run, the peak of each of four real ranks."""
    patch = f"RUNS, FOLDER = {runs!r}, {str(folder)!r}{MEASURE}"
    start(4, folder, patch=patch, source=source).succeeds()
    return torch.tensor([json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]).T


def assert_peaks_match(layout, peaks):
    real = peaks.view(len(layout["stages"]), -1).amax(1).tolist()
    # A plan has the copies that a CPU's kernels make of bfloat16, which the counter cannot see.
    allowed = 0.05 if "bfloat16" in layout["flags"] else 0.03
    assert [x["peak"] for x in layout["stages"]] == pytest.approx(real, rel=allowed), layout


def layout_of(*flags):
    return planned(*flags)[0]


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_the_peak_of_each_stage_is_within_3_percent_of_a_real_run(tmp_path, half):
    runs = [f"{WIDE} {flags}" for flags in LAYOUTS[half::2]]
    for flags, peaks in zip(runs, real_peaks(runs, tmp_path), strict=True):
        assert_peaks_match(layout_of(flags, "--ranks 4"), peaks)


# Real widths cost nothing on the meta device, but each layer does.
LLAMA = f"--config {ROOT / 'configs/llama_1b.toml'} --gpu H100 --n-layer 4 --no-tie-embeddings"
LLAMA += " --micro-batch-size 1"


@pytest.mark.parametrize(
    "flags",
    [
        "--schedule gpipe --shard-weights --n-layer 2",
        "--schedule zero-bubble --n-layer 2 --tie-embeddings",
        "--schedule interleaved --shard-weights",
    ],
)
def test_a_shortened_step_counts_as_the_whole_one_does(monkeypatch, flags):
    flags += " --ranks 4 --pp 2 --global-batch-size 18 --micro-batch-size 1 --vocab-size 8192"
    short, shortened = layout_of(LLAMA, flags), _dry_run._shortened

    def whole(cfg, n_micro, stage):
        assert shortened(cfg, n_micro, stage) < n_micro
        return n_micro

    monkeypatch.setattr(_dry_run, "_shortened", whole)
    full = layout_of(LLAMA, flags)
    for name in "bytes_per_step", "floor_seconds":
        assert short[name] == pytest.approx(full[name], rel=0.01 if "inter" in flags else 1e-9)
    assert short["stages"] == [pytest.approx(stage, rel=1e-3) for stage in full["stages"]]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tp 4 --cp 2",
        "--shard-weights --recompute",
        "--shard-weights --recompute --micro-batch-size 4",
        "--n-expert 8 --vocab-size 8192",
        "--pp 2 --schedule zero-bubble --vocab-size 8192",
        "--n-expert 8 --ep 8 --vocab-size 8192",
    ],
)
def test_the_formulas_are_near_the_count(flags):
    """They choose what a search tries."""
    flags = words(LLAMA, "--ranks 16 --global-batch-size 64", flags)
    job, layout = planner._describe_job(*planner._parse(flags)), layout_of(flags)
    assert _guess.peak(*job.settle(), 16) == pytest.approx(layout["peak_bytes"], rel=0.15)
    seconds, _ = _guess.seconds(*job.settle(), 16, job.gpu)
    assert seconds == pytest.approx(layout["floor_seconds"], rel=0.1)


def test_a_plan_counts_the_communicators_and_the_host_memory_of_a_save():
    plain, split = (layout_of(LLAMA, "--ranks 8 --n-layer 2", f) for f in ("", "--tp 2 --pp 2"))
    assert plain["room_bytes"] == 0.9 * 85e9 - 1e9 == split["room_bytes"] + 3 * 0.5e9
    assert plain["save_host_bytes"] == plain["checkpoint_bytes"] / 8


@quick
def test_the_floor_and_the_idle_share_by_hand():
    flags = "--global-batch-size 3 --micro-batch-size 1 --n-layer 2 --vocab-size 8192"
    layers = 2 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    seconds = 6 * 3 * 4096 * (layers + 8192 * 2048 + 2 * 2048 * 4096) / 989e12
    assert layout_of(LLAMA, flags)["floor_seconds"] == pytest.approx(seconds)
    apart = layout_of(LLAMA, flags, "--ranks 2 --pp 2")
    assert apart["idle_share"] == 1 / 4
    assert apart["floor_seconds"] == pytest.approx(seconds / 2 / (3 / 4))
    # --tp waits for its bytes: at 450 GB/s within a node, and at 50 between two.
    near, far = (layout_of(LLAMA, flags, "--ranks 2 --tp 2 --ranks-per-node", [n]) for n in (2, 1))
    sent = near["bytes_per_step"]["tp"] / 2
    assert far["floor_seconds"] - near["floor_seconds"] == pytest.approx(sent / 50e9 - sent / 450e9)


def test_an_edit_of_the_model_shows_in_the_plan(monkeypatch):
    flags = "--global-batch-size 1 --n-layer 1 --vocab-size 8192"
    before, build, forward = layout_of(LLAMA, flags), model.Block.__init__, model.Block.forward

    def with_adapter(self, *args):
        build(self, *args)
        self.adapter = torch.nn.Linear(2048, 512, bias=False)

    def through_adapter(self, x, batch):
        return forward(self, x + self.adapter(x).tanh().sum(-1, keepdim=True), batch)

    monkeypatch.setattr(model.Block, "__init__", with_adapter)
    monkeypatch.setattr(model.Block, "forward", through_adapter)
    after = layout_of(LLAMA, flags)
    more = {name: size - before["stages"][0][name] for name, size in after["stages"][0].items()}
    assert more["optimizer"] == 8 * 2048 * 512 and more["activations"] > 2 * 4096 * (2048 + 512)
    flops = (after["floor_seconds"] - before["floor_seconds"]) * 989e12
    assert flops == pytest.approx(6 * 4096 * 2048 * 512, rel=1e-3)


@quick
def test_an_edited_head_is_planned_on_the_path_that_a_run_gives_it(monkeypatch):
    flags = "--n-layer 1 --seq-len 64 --vocab-size 4099 --dtype float32"
    unedited, logits = layout_of(TINY, flags)["peak_bytes"], model.Head.logits
    monkeypatch.setattr(model.Head, "logits", lambda *args: 30 * (logits(*args) / 30).tanh())
    with counting("cpu") as memory:
        trainer(flags).step()
    assert memory.peak > 1.5 * unedited
    assert layout_of(TINY, flags)["peak_bytes"] == pytest.approx(memory.peak, rel=0.03)


def test_a_new_schedule_shows_in_the_plan_as_it_runs(tmp_path):
    source = edited(tmp_path, "A new schedule: ZB-V")
    flags = f"{WIDE} --pp 2 --schedule zb-v --micro-batch-size 1"
    flags += " --tie-embeddings --global-batch-size 16 --dtype float64 --seq-len 32"
    argv = words(flags, "--ranks 4 --json", [tmp_path / "plan.json"])
    Share(0, argv, entry="tools.plan", source=source).succeeds()
    (layout,) = json.loads((tmp_path / "plan.json").read_text())
    assert_peaks_match(layout, real_peaks([flags], tmp_path, source)[0])
    assert layout["idle_share"] == pytest.approx(1 / (6 * 8 + 1))
    assert layout["bytes_per_step"]["pp"] == 2 * 2 * 16 * 32 * 64 * 8  # at two boundaries


@quick
def test_an_edit_that_reads_a_value_is_refused_with_advice_that_works(monkeypatch):
    monkeypatch.setattr(model.Block, "dropout", lambda _, x, *__, **___: x * x.max().item())
    with pytest.raises(support.errors.UsageError, match="is_meta"):
        layout_of(TINY)
    monkeypatch.setattr(model.Block, "dropout", lambda _, x, *__, **___: x if x.is_meta else 1 / 0)
    assert layout_of(TINY)["fits"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.soak
def test_the_longest_context_is_planned_in_under_2_gb_and_so_is_a_run_of_no_steps():
    patch = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, -1))"
    flags = "--gpu H100 --n-layer 1 --head-dim 128 --seq-len 16777216 --steps 0 --warmup-steps 0"
    tool("plan", flags, patch=patch).succeeds()


def test_the_best_layout_trains_and_writes_a_checkpoint_of_the_planned_size(capsys, out):
    flags = "--ranks 2 --search --optimizer muon --steps 2 --no-recompute --n-layer 2"
    layouts = planned(TINY, flags)
    floors = [layout["floor_seconds"] for layout in layouts]
    assert len(layouts) == 3 and floors == sorted(floors) and all(x["fits"] for x in layouts)
    assert f"train.py {layouts[0]['flags']}" in capsys.readouterr().out
    start(2, out, shlex.split(layouts[0]["flags"])).succeeds()
    written = sum(file.stat().st_size for file in checkpoint.latest(out).glob("rank_*"))
    assert written == layouts[0]["checkpoint_bytes"]


def test_a_search_gives_up_speed_for_room_and_then_asks_for_ranks(capsys):
    flags = f"{LLAMA} --n-layer 2 --vocab-size 8192 --global-batch-size 8 --pp 1 --ranks 2"
    roomy, tight = (layout_of(flags, "--search", more) for more in ("", "--memory-gb 3.8"))
    assert tight["peak_bytes"] < tight["room_bytes"] < roomy["peak_bytes"]
    assert tight["floor_seconds"] > roomy["floor_seconds"]

    (layout,) = planned(flags, "--memory-gb 3 --search")
    assert not layout["fits"] and layout["peak_bytes"] > layout["room_bytes"]
    ranks, command = re.search(
        r"On (\d+) ranks.*train\.py (.*)", capsys.readouterr().out, re.S
    ).groups()
    assert layout_of(command, "--gpu H100 --memory-gb 3 --ranks", ranks)["fits"]


@quick
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--gpu NAME"),
        ("--gpu H100 --device cpu", "either"),
        ("--gpu A1000", "A100"),
        ("--gpu H100 --ranks 0", "--ranks"),
        ("--gpu H100 --memory-gb nan", "--memory-gb"),
        ("--gpu H100 --json /no/such/plan.json", "--json"),
        ("--gpu H100 --data /no/such/tokens", "--vocab-size"),
        ("--gpu H100 --ranks 2 --tp 4", "multiple of 4"),
        ("--gpu H100 --ranks 3 --pp 2", "multiple of 2"),
        ("--gpu H100 --n-layer 1000000", "to 2,048"),
        ("--gpu H100 --global-batch-size 1000000000", "--global-batch-size"),
    ],
)
def test_bad_input_is_refused_by_name(flags, named):
    for searching in "", "--search":
        with pytest.raises(support.errors.UsageError, match=named):
            planned(flags, searching)


@quick
@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("llama_1b", 1_235_814_400), ("llama_8b", 8_030_261_248), ("mixtral_8x7b", 46_702_792_704)],
)
def test_a_preset_has_the_size_of_its_namesake(preset, parameters):
    flags = ["--config", str(ROOT / f"configs/{preset}.toml"), "--gpu", "H100"]
    assert n_parameters(planner._describe_job(*planner._parse(flags)).settle()[1]) == parameters
