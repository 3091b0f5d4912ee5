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
from harness import ROOT, TINY, Share, edited, n_parameters, quick, start, tool, words
from tools import plan as planner
from tools.plan import _dry_run, _estimate, _search


def job_of(*flags):
    return planner._describe_job(*planner._parse(words(*flags)))


def layout_of(*flags):
    return planner._layouts(job_of(*flags), searching=False)[0]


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
    import datetime, gc
    from torch.profiler import profile
    from tools import verify

    def peak_of(flags):
        "From the allocator's own reports, which know nothing of tools._common.tensor_counter."
        plan = support.run_record.resolve(support.config.parse_flags(flags.split()), 4)
        mesh = support.devices.start_mesh(plan.cfg)
        torch.set_num_threads(1)
        for _ in range(5):
            gc.collect()
            with profile(profile_memory=True) as profiler:
                trainer = train.Trainer(*plan, mesh)
                trainer.model.initialize(0, 0.02)
                trainer.step()
                trainer.step()
                for bucket in trainer.data_parallel.buckets:
                    bucket.wait()
                del trainer, bucket
                dist.barrier()
                gc.collect()
            events = profiler.profiler.kineto_results.events()
            changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
            live = torch.tensor([nbytes for _, nbytes in changes]).cumsum(0)
            # What one of gloo's threads happens to free is not reported, and is left over here.
            spoilt = (live[-1] > 0.01 * live.max()).int()
            dist.all_reduce(spoilt)
            if not spoilt:
                break
        return int(live.max())

    def traffic_of(flags):
        return verify.compare(flags.split()).bytes_per_step

    def main():
        support.devices.connect(datetime.timedelta(seconds=240))
        gc.freeze()
        with open(f"FOLDER/{RANK}.json", "w") as file:
            json.dump([MEASURED(flags) for flags in RUNS], file)
        dist.barrier()
        os._exit(0)

    train.main = main
"""


def measured(function, runs, folder, source=None):
    """For each run, what each of four real ranks found."""
    patch = MEASURE.replace("MEASURED", function).replace("RUNS", repr(runs))
    start(4, folder, patch=patch.replace("FOLDER", str(folder)), source=source).succeeds()
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
    return zip(*ranks, strict=True)


def test_the_peak_of_each_stage_is_within_3_percent_of_a_real_run(tmp_path):
    runs, ratios = [f"{WIDE} {flags}" for flags in LAYOUTS], {}
    for flags, peaks in zip(LAYOUTS, measured("peak_of", runs, tmp_path), strict=True):
        stages = planner._stages(layout_of(WIDE, flags, "--ranks 4"))
        real = torch.tensor(peaks).view(len(stages), -1).amax(1).tolist()
        for number, stage in enumerate(stages):
            ratios[flags, number] = stage["peak"] / real[number]
    print(*(f"{ratio:.4f} {key}" for key, ratio in ratios.items()), sep="\n")
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.03)


def test_the_traffic_is_what_verify_records(tmp_path):
    runs = [f"{TINY} {LAYOUTS[number]}" for number in (1, 3, 5, 7, 9, 10, 12, 14)]
    for flags, ranks in zip(runs, measured("traffic_of", runs, tmp_path), strict=True):
        assert layout_of(flags, "--ranks 4").traffic == ranks[0], flags


# Real widths cost nothing on the meta device, but each layer does.
LLAMA = f"--config {ROOT / 'configs/llama_1b.toml'} --gpu H100 --n-layer 4 --no-tie-embeddings"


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
        n, _, passes = shortened(cfg, n_micro, stage)
        assert n < n_micro
        return n_micro, passes, passes

    monkeypatch.setattr(_dry_run, "_shortened", whole)
    full = layout_of(LLAMA, flags)
    assert short.traffic == full.traffic and short.floor == pytest.approx(full.floor)
    assert [r.peak for r in short.ranks] == pytest.approx([r.peak for r in full.ranks], rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tp 4 --cp 2",
        "--dtype float64 --tp 4 --micro-batch-size 1",
        "--shard-weights --recompute",
        "--pp 2 --schedule zero-bubble --vocab-size 8192",
        "--n-expert 8 --ep 8 --vocab-size 8192",
    ],
)
def test_the_formulas_are_near_the_count(flags):
    """They choose the default micro-batch, and what a search tries first."""
    job = job_of(LLAMA, "--ranks 16 --global-batch-size 64", flags)
    layout = _search.count(job, *job.settle())
    cfg, shape = layout.cfg, layout.shape
    assert _estimate.likely_peak(cfg, shape, 16) == pytest.approx(layout.peak, rel=0.1)
    assert _search._guessed_rank(job, cfg, shape)[0] == pytest.approx(layout.floor, rel=0.1)


def test_a_plan_counts_the_communicators_and_the_host_memory_of_a_save():
    plain, split = (layout_of(LLAMA, "--ranks 8 --n-layer 2", f) for f in ("", "--tp 2 --pp 2"))
    assert plain.room == 0.9 * 85e9 - 1e9 and split.room == plain.room - 3 * 0.5e9
    assert planner._host_bytes(plain) == 12 * n_parameters(plain.shape) / 8


@quick
def test_the_floor_and_the_idle_share_by_hand():
    flags = "--global-batch-size 3 --micro-batch-size 1 --n-layer 2 --vocab-size 8192"
    layers = 2 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    flops = 6 * 3 * 4096 * (layers + 8192 * 2048 + 2 * 2048 * 4096)
    assert layout_of(LLAMA, flags).floor == pytest.approx(flops / 989e12)
    apart = layout_of(LLAMA, flags, "--ranks 2 --pp 2")
    assert apart.idle == 1 / 4 and apart.floor == pytest.approx(flops / 989e12 / 2 / (3 / 4))
    # --tp waits for its bytes: at 450 GB/s within a node, and at 50 between two.
    near, far = (layout_of(LLAMA, flags, "--ranks 2 --tp 2 --ranks-per-node", [n]) for n in (2, 1))
    sent = near.traffic["tp"] / 2
    assert far.floor - near.floor == pytest.approx(sent / 50e9 - sent / 450e9)


def test_an_edit_of_the_model_shows_in_the_plan(monkeypatch):
    flags = "--global-batch-size 1 --n-layer 1 --vocab-size 8192"
    (before,), build, forward = (
        layout_of(LLAMA, flags).ranks,
        model.Block.__init__,
        model.Block.forward,
    )

    def with_adapter(self, *args):
        build(self, *args)
        self.adapter = torch.nn.Linear(2048, 512, bias=False)

    def through_adapter(self, x, batch):
        return forward(self, x + self.adapter(x).tanh().sum(-1, keepdim=True), batch)

    monkeypatch.setattr(model.Block, "__init__", with_adapter)
    monkeypatch.setattr(model.Block, "forward", through_adapter)
    (after,) = layout_of(LLAMA, flags).ranks
    assert after.optimizer - before.optimizer == 8 * 2048 * 512
    assert after.flops - before.flops == 6 * 4096 * 2048 * 512
    assert after.activations - before.activations > 2 * 4096 * (2048 + 512)


def test_a_new_schedule_shows_in_the_plan_as_it_runs(tmp_path):
    source = edited(tmp_path, "A new schedule: ZB-V")
    flags = f"{WIDE} --pp 2 --schedule zb-v --micro-batch-size 1 --global-batch-size 20"
    for more in "", "--tie-embeddings":
        argv = words(flags, more, "--ranks 4 --json", [tmp_path / "plan.json"])
        Share(0, argv, entry="tools.plan", source=source).succeeds()
        (layout,) = json.loads((tmp_path / "plan.json").read_text())
        (peaks,) = measured("peak_of", [f"{flags} {more}"], tmp_path, source)
        real = torch.tensor(peaks).view(2, -1).amax(1).tolist()
        assert [stage["peak"] for stage in layout["stages"]] == pytest.approx(real, rel=0.03)
        assert layout["idle_share"] == pytest.approx(1 / (6 * 10 + 1))

    argv[argv.index("float32")] = "float64"  # as verify runs
    Share(0, argv, entry="tools.plan", source=source).succeeds()
    (traffic,) = measured("traffic_of", [f"{flags} {more}"], tmp_path, source)
    assert json.loads((tmp_path / "plan.json").read_text())[0]["bytes_per_step"] == traffic[0]


@quick
def test_an_edit_that_reads_a_value_is_refused_with_advice_that_works(monkeypatch):
    monkeypatch.setattr(model.Block, "dropout", lambda _, x, *__, **___: x * x.max().item())
    with pytest.raises(support.UsageError, match="is_meta"):
        layout_of(TINY)
    monkeypatch.setattr(model.Block, "dropout", lambda _, x, *__, **___: x if x.is_meta else 1 / 0)
    assert layout_of(TINY).fits


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_the_longest_context_is_planned_in_under_2_gb_and_so_is_a_run_of_no_steps():
    patch = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, -1))"
    flags = "--gpu H100 --n-layer 1 --head-dim 128 --seq-len 16777216 --steps 0 --warmup-steps 0"
    tool("plan", flags, patch=patch).succeeds()


def planned(tmp_path, *flags):
    job = tool("plan", ["--json", tmp_path / "plan.json"], *flags).succeeds()
    return job.output, json.loads((tmp_path / "plan.json").read_text())


def test_the_best_layout_trains_and_writes_a_checkpoint_of_the_planned_size(tmp_path, out):
    flags = "--ranks 2 --search --optimizer muon --steps 2 --no-recompute --n-layer 2"
    output, layouts = planned(tmp_path, TINY, flags)
    floors = [layout["floor_seconds"] for layout in layouts]
    assert len(layouts) == 3 and floors == sorted(floors) and all(x["fits"] for x in layouts)
    assert f"train.py {layouts[0]['flags']}" in output
    start(2, out, shlex.split(layouts[0]["flags"])).succeeds()
    written = sum(file.stat().st_size for file in checkpoint.latest(out).glob("rank_*"))
    assert written == layouts[0]["checkpoint_bytes"]


def test_a_search_gives_up_speed_for_room_and_then_asks_for_ranks(tmp_path):
    flags = f"{LLAMA} --n-layer 2 --vocab-size 8192 --global-batch-size 8 --pp 1 --ranks 2"
    (roomy,) = _search.search(job_of(flags), wanted=1)
    (tight,) = _search.search(job_of(flags, "--memory-gb 3.8"), wanted=1)
    assert tight.fits and tight.peak < tight.room < roomy.peak and tight.floor > roomy.floor

    output, (layout,) = planned(tmp_path, flags, "--memory-gb 3 --search")
    assert not layout["fits"] and layout["peak_bytes"] > layout["room_bytes"]
    ranks, command = re.search(r"On (\d+) ranks.*train\.py (.*)", output, re.S).groups()
    assert layout_of(command, "--gpu H100 --memory-gb 3 --ranks", ranks).fits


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
        ("--gpu H100 --n-layer 1000000", "limit"),
        ("--gpu H100 --global-batch-size 1000000000", "--global-batch-size"),
    ],
)
def test_bad_input_is_refused_by_name(flags, named):
    for searching in False, True:
        with pytest.raises(support.UsageError, match=named):
            planner._layouts(job_of(flags), searching)


@quick
@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("llama_1b", 1_235_814_400), ("llama_8b", 8_030_261_248), ("mixtral_8x7b", 46_702_792_704)],
)
def test_a_preset_has_the_size_of_its_namesake(preset, parameters):
    _, shape = job_of(["--config", ROOT / f"configs/{preset}.toml"], "--gpu H100").settle()
    assert n_parameters(shape) == parameters
