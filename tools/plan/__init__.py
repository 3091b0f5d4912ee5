"""Learn whether a layout fits and what it costs, with no data, GPU or launcher.

    python -m tools.plan --config configs/llama_8b.toml --ranks 64 --gpu H100 --tp 4
    python -m tools.plan --config configs/llama_8b.toml --ranks 64 --gpu H100 --search

It takes train.py's flags, and runs the real training step on tensors that have no values. So an
edit of the model shows in the plan, unless it reads a tensor's value, as `.item()` does.
"""

import argparse
import dataclasses
import gc
import os
import shlex
import sys
from typing import Any, NoReturn

import parallel
from support import hardware
from support.config import Config
from support.console import describe_layout
from support.data import open_data
from support.errors import UsageError
from support.flags import parse_flags
from support.memory import memory_limits
from support.outline import count_parameters, outline
from support.settings import inherit
from support.speed import find_gpu
from tools._common import cli
from tools._common.tensor_counter import in_units
from tools.plan import _search, _step_time
from tools.plan._dry_run import bytes_by_axis
from tools.plan._gpus import GPUS, Gpu
from tools.plan._search import Job, Layout

_PROCESS = 0.4e9  # bytes of a CPU rank's Python and torch
_NAMES = ", ".join(gpu.name for gpu in GPUS)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own options, and train.py's flags."""
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, ranks = parser.add_argument, cli.within(int, 1, _search.MOST_RANKS + 1)
    add("--ranks", type=ranks, default=1, metavar="N", help="in the whole job (default: 1)")
    add("--gpu", metavar="NAME", help=f"{_NAMES}; or --device cpu")
    add("--memory-gb", type=cli.within(float, 1e-9, 1e9), metavar="X", help="(default: the GPU's)")
    add("--ranks-per-node", type=ranks, metavar="N", help="(default: as the GPU is usually sold)")
    add("--search", action="store_true", help="choose the layout's flags that you leave out")
    add("--json", type=cli.new_file, metavar="FILE", help="write the layouts there, the best first")
    return parser.parse_known_args(argv)


def _choose_gpu(args: argparse.Namespace, cfg: Config) -> tuple[Config, Gpu]:
    if cfg.device not in (("auto", "cuda") if args.gpu else ("cpu",)):
        raise UsageError("say what to plan for: either --gpu NAME (such as H100) or --device cpu")
    if args.gpu:
        if not (gpu := find_gpu(args.gpu, {gpu.name: gpu for gpu in GPUS})):
            raise UsageError(
                f"--gpu {args.gpu} is not known: give --memory-gb, and one of {_NAMES}"
            )
        cfg = dataclasses.replace(cfg, device="cuda", dtype=cfg.dtype.replace("auto", "bfloat16"))
    else:
        cfg, here = hardware.fit_hardware(cfg), args.ranks_per_node or args.ranks
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        machine = min([physical, *memory_limits()])
        gpu = Gpu("CPU", max(0, machine / here - _PROCESS) / 1e9, 2, 1, per_node=here)
    gigabytes, per_node = args.memory_gb or gpu.gigabytes, args.ranks_per_node or gpu.per_node
    return cfg, gpu._replace(gigabytes=gigabytes, per_node=per_node)


def _describe_job(args: argparse.Namespace, flags: list[str]) -> Job:
    cfg, gpu = _choose_gpu(args, Config(**(given := parse_flags(flags))))
    inherited = inherit(cfg, given)[0] if cfg.init_from or cfg.branch_from else None
    if cfg.vocab_size is None and (cfg.data or cfg.mix):
        if cfg.data and not os.path.exists(cfg.data):
            raise UsageError(f"{cfg.data} is not here to tell its vocabulary: give --vocab-size")
        cfg.vocab_size = open_data(cfg, None).vocab_size
    cfg.vocab_size = cfg.vocab_size or 256  # bytes
    return Job(cfg, given, inherited, args.ranks, gpu)


def _chosen(job: Job, layout: Layout) -> list[str]:
    """The flags that the plan adds to the user's."""
    defaults = vars(Config()) | {"virtual_stages": 2 if layout.cfg.schedule == "interleaved" else 1}
    values = {name: vars(layout.cfg)[name] for name in _search.CHOICES if name not in job.given}
    return cli.as_flags({name: value for name, value in values.items() if value != defaults[name]})


def _figures(layout: Layout) -> dict[str, Any]:
    cfg, saved = layout.cfg, 0
    for shard in parallel.shards_of(outline(layout.shape, cfg.seq_len)):
        moments = 1 if cfg.optimizer == "muon" and shard.role in ("input", "output") else 2
        saved += shard.param.numel() * (1 + moments * shard.param.requires_grad)
    stages = {}  # the fullest rank of each
    for rank in sorted(layout.ranks, key=lambda rank: rank.memory["peak"]):
        stages[rank.rank * cfg.pp // layout.world] = rank.memory
    return {
        "ranks": layout.world,
        "peak_bytes": layout.peak,
        "room_bytes": round(layout.room),
        "fits": layout.fits,
        "stages": [stages[stage] for stage in range(cfg.pp)],
        "bytes_per_step": bytes_by_axis(layout.ranks),
        "idle_share": layout.idle,
        "floor_seconds": layout.floor,
        "save_host_bytes": max(rank.saved for rank in layout.ranks),
        "checkpoint_bytes": saved * (8 if cfg.dtype == "float64" else 4),
    }


def _show(gpu: Gpu, layout: Layout) -> None:
    cfg, figures = layout.cfg, _figures(layout)
    size, on_host = count_parameters(layout.shape, cfg.seq_len)[0], figures["save_host_bytes"]
    print(
        f"model    {size:,} parameters; a checkpoint takes {in_units(figures['checkpoint_bytes'])}"
    )
    print(f"layout   {describe_layout(cfg, layout.world)}" + ", recomputed" * cfg.recompute)
    print("stage" + "".join(f"{name:>13}" for name in figures["stages"][0]))
    for number, stage in enumerate(figures["stages"]):
        print(f"{number:>5}" + "".join(f"{in_units(size):>13}" for size in stage.values()))
    peak, room, whole = map(in_units, (layout.peak, max(0, layout.room), gpu.gigabytes * 1e9))
    verdict = "fits" if layout.fits else "DOES NOT FIT"
    print(f"memory   {verdict}: {peak} of {room}, which is {whole} less a margin")
    on_node = in_units(on_host * min(layout.world, gpu.per_node))
    print(f"saving   a rank copies {in_units(on_host)} to host memory, and a node {on_node}")
    if sizes := [f"{axis} {in_units(n)}" for axis, n in figures["bytes_per_step"].items()]:
        print(f"traffic  {', '.join(sizes)} in a step, from all ranks")
    speed = cfg.global_batch_size * cfg.seq_len / layout.floor
    idle = f", with the pipeline idle for {layout.idle:.1%}" if cfg.pp > 1 else ""
    print(f"floor    {layout.floor:.3g} s a step ({speed:,.0f} tokens/s){idle}")
    links = f"{gpu.link:g} GB/s among {gpu.linked} of them, and {gpu.network:g} GB/s beyond"
    print(
        f"{'':9}if each {gpu.name} did {_step_time.peak_flops(cfg, gpu) / 1e12:g} TFLOP/s, {links}"
    )
    if cfg.n_expert:
        print("note     the experts' load is taken to be even; a busier expert needs more")
    if cfg.compile:
        print("note     memory is counted without --compile, whose kernels are not known here")


def _command_line(job: Job, layout: Layout, flags: list[str]) -> str:
    per_node = max(n for n in _search.divisors(layout.world) if n <= job.gpu.per_node)
    launcher = f"torchrun --nproc-per-node {per_node}"
    if (nodes := layout.world // per_node) > 1:
        launcher += f" --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HEAD_NODE:29400"
    return f"{launcher} \\\n    train.py {shlex.join(flags + _chosen(job, layout))}"


def _plan(argv: list[str]) -> None:
    args, flags = _parse(argv)
    job = _describe_job(args, flags)
    found = _search.search(job) if args.search else [Layout(job, *job.settle())]
    best = (layouts := found or [_search.nearest(job)])[0]
    if args.json:
        named = [{"flags": shlex.join(flags + _chosen(job, x))} | _figures(x) for x in layouts]
        cli.write_json(args.json, named)
    if args.search and best.fits:
        print(f"{'floor':>9}{'peak':>10}  flags")
        for layout in layouts:
            print(f"{layout.floor:7.3g} s{in_units(layout.peak):>10} ", *_chosen(job, layout))
        print()
    _show(job.gpu, best)
    if best.fits:
        print(f"\n{_command_line(job, best, flags)}")
    elif not args.search:
        print("\nAdd --search, and leave out the flags that it may choose.")
    elif larger := _search.on_more_ranks(job):
        print(f"\nNo layout fits on {job.world} ranks. On {larger.world} ranks this one would:")
        print(_command_line(job, larger, flags))
    else:
        print("\nNo number of ranks has room: leave more flags open, or make the model smaller.")


def main() -> NoReturn:
    gc.freeze()  # or each of many collections would walk through all of torch
    cli.run(lambda: _plan(sys.argv[1:]))
