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
from typing import NoReturn

import parallel
from support import hardware, parents
from support.config import Config
from support.data import open_data
from support.errors import UsageError
from support.flags import parse_flags
from support.memory import memory_limits
from support.opening import describe_layout
from support.outline import count_parameters, outline
from support.settings import inherit
from support.speed import find_gpu
from tools._common import cli, trainers
from tools._common.tensor_counter import in_units
from tools.plan import _search, _step_time
from tools.plan._dry_run import Memory, bytes_by_axis
from tools.plan._gpus import GPUS, Gpu
from tools.plan._search import Job, Layout

_PROCESS = 0.4e9  # bytes of a CPU rank's Python and torch
_NAMES = ", ".join(gpu.name for gpu in GPUS)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own options, and train.py's flags."""
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    ranks = cli.within(int, 1, _search.MOST_RANKS + 1)
    add("--ranks", type=ranks, default=1, metavar="N", help="in the whole job (default: 1)")
    add("--gpu", metavar="NAME", help=f"{_NAMES}; or --device cpu")
    add("--memory-gb", type=cli.within(float, 1e-9, 1e9), metavar="X", help="(default: the GPU's)")
    add("--ranks-per-node", type=ranks, metavar="N", help="(default: as the GPU is usually sold)")
    add("--search", action="store_true", help="choose the layout's flags that you leave out")
    add("--json", type=cli.new_file, metavar="FILE", help="write the layouts there, the best first")
    return parser.parse_known_args(argv)


def _this_machine(ranks_here: int) -> Gpu:
    """A rank's part of it, described as if that were a GPU."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for_tensors = min([physical, *memory_limits()]) / ranks_here - _PROCESS
    return Gpu("CPU", max(0, for_tensors) / 1e9, link=2, network=1, per_node=ranks_here)


def _choose_gpu(args: argparse.Namespace, cfg: Config) -> tuple[Config, Gpu]:
    if args.gpu and cfg.device in ("auto", "cuda"):
        gpu = find_gpu(args.gpu, {gpu.name: gpu for gpu in GPUS})
        if not gpu:
            raise UsageError(
                f"--gpu {args.gpu} is not known: give --memory-gb, and one of {_NAMES}"
            )
        dtype = "bfloat16" if cfg.dtype == "auto" else cfg.dtype
        cfg = dataclasses.replace(cfg, device="cuda", dtype=dtype)
    elif not args.gpu and cfg.device == "cpu":
        cfg = hardware.fit_hardware(cfg)
        gpu = _this_machine(args.ranks_per_node or args.ranks)
    else:
        raise UsageError("say what to plan for: either --gpu NAME (such as H100) or --device cpu")
    return cfg, gpu._replace(
        gigabytes=args.memory_gb or gpu.gigabytes, per_node=args.ranks_per_node or gpu.per_node
    )


def _vocab_size(cfg: Config) -> int:
    if cfg.vocab_size:
        return cfg.vocab_size
    if not cfg.data and not cfg.mix:
        return 256  # the default data is bytes
    if cfg.data and not os.path.exists(cfg.data):
        raise UsageError(f"{cfg.data} is not here to tell its vocabulary: give --vocab-size")
    return open_data(cfg, None).vocab_size


def _describe_job(args: argparse.Namespace, flags: list[str]) -> Job:
    given = parse_flags(flags)
    told, inherited = given, None
    if named := parents.named_by(given):
        told, inherited = inherit(given, parents.peek(named).manifest)
    cfg, gpu = _choose_gpu(args, Config(**told))
    trainers.check_ranks(cfg, args.ranks)
    cfg = dataclasses.replace(cfg, vocab_size=_vocab_size(cfg))
    return Job(cfg, given, inherited, args.ranks, gpu)


def _chosen(job: Job, layout: Layout) -> list[str]:
    """The flags that the plan adds to the user's."""
    defaults = Config(virtual_stages=2 if layout.cfg.schedule == "interleaved" else 1)
    chosen = {}
    for name in _search.CHOICES:
        value = getattr(layout.cfg, name)
        if name not in job.given and value != getattr(defaults, name):
            chosen[name] = value
    return cli.as_flags(chosen)


def _checkpoint_bytes(layout: Layout) -> int:
    cfg = layout.cfg
    numbers = 0
    for shard in parallel.shards_of(outline(layout.shape, cfg.seq_len)):
        numbers += shard.param.numel()
        if shard.param.requires_grad:
            is_muons = cfg.optimizer == "muon" and shard.role in ("input", "output")
            numbers += shard.param.numel() * (1 if is_muons else 2)  # its moments
    return numbers * (8 if cfg.dtype == "float64" else 4)


def _figures(layout: Layout) -> dict[str, object]:
    """For --json."""
    return {
        "ranks": layout.world,
        "peak_bytes": layout.peak,
        "room_bytes": round(layout.room),
        "fits": layout.fits,
        "stages": [memory._asdict() for memory in layout.stages()],
        "bytes_per_step": bytes_by_axis(layout.ranks),
        "idle_share": layout.idle,
        "floor_seconds": layout.floor,
        "save_host_bytes": layout.saved,
        "checkpoint_bytes": _checkpoint_bytes(layout),
    }


def _show_memory(gpu: Gpu, layout: Layout) -> None:
    cfg = layout.cfg
    size = count_parameters(layout.shape, cfg.seq_len)[0]
    print(f"model    {size:,} parameters; a checkpoint takes {in_units(_checkpoint_bytes(layout))}")
    recomputed = ", recomputed" if cfg.recompute else ""
    print(f"layout   {describe_layout(cfg, layout.world)}{recomputed}")
    print("stage" + "".join(f"{name:>13}" for name in Memory._fields))
    for stage, memory in enumerate(layout.stages()):
        print(f"{stage:>5}" + "".join(f"{in_units(size):>13}" for size in memory))
    verdict = "fits" if layout.fits else "DOES NOT FIT"
    print(
        f"memory   {verdict}: {in_units(layout.peak)} of {in_units(max(0, layout.room))}, "
        f"which is {in_units(gpu.gigabytes * 1e9)} less a margin"
    )
    on_node = in_units(layout.saved * min(layout.world, gpu.per_node))
    print(f"saving   a rank copies {in_units(layout.saved)} to host memory, and a node {on_node}")


def _show_time(gpu: Gpu, layout: Layout) -> None:
    cfg = layout.cfg
    traffic = [f"{axis} {in_units(size)}" for axis, size in bytes_by_axis(layout.ranks).items()]
    if traffic:
        print(f"traffic  {', '.join(traffic)} in a step, from all ranks")
    speed = cfg.global_batch_size * cfg.seq_len / layout.floor
    idle = f", with the pipeline idle for {layout.idle:.1%}" if cfg.pp > 1 else ""
    print(f"floor    {layout.floor:.3g} s a step ({speed:,.0f} tokens/s){idle}")
    print(
        f"         if each {gpu.name} did {_step_time.peak_flops(cfg, gpu) / 1e12:g} TFLOP/s, "
        f"{gpu.link:g} GB/s among {gpu.linked} of them, and {gpu.network:g} GB/s beyond"
    )
    if cfg.n_expert:
        print("note     the experts' load is taken to be even; a busier expert needs more")
    if cfg.compile:
        print("note     memory is counted without --compile, whose kernels are not known here")


def _command_line(job: Job, layout: Layout, flags: list[str]) -> str:
    per_node = max(n for n in _search.divisors(layout.world) if n <= job.gpu.per_node)
    nodes = layout.world // per_node
    launcher = f"torchrun --nproc-per-node {per_node}"
    if nodes > 1:
        launcher += f" --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HEAD_NODE:29400"
    return f"{launcher} \\\n    train.py {shlex.join(flags + _chosen(job, layout))}"


def _plan(argv: list[str]) -> None:
    args, flags = _parse(argv)
    job = _describe_job(args, flags)
    if args.search:
        layouts = _search.search(job) or [_search.nearest(job)]
    else:
        layouts = [_search.rehearsed(job, *job.settle())]
    best = layouts[0]

    if args.json:
        entries = [
            {"flags": shlex.join(flags + _chosen(job, layout)), **_figures(layout)}
            for layout in layouts
        ]
        cli.write_json(args.json, entries)
    if args.search and best.fits:
        print("    floor      peak  flags")
        for layout in layouts:
            print(f"{layout.floor:7.3g} s{in_units(layout.peak):>10} ", *_chosen(job, layout))
        print()
    _show_memory(job.gpu, best)
    _show_time(job.gpu, best)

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
