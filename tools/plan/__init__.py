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
from pathlib import Path
from typing import Any, NoReturn

from support import UsageError, devices
from support.config import Config, dashed, parse_flags
from support.data import open_data
from support.edit_checks import check_experts, count_parameters
from support.logs import describe_layout
from support.run_record import inherit
from tools._common import cli
from tools._common.tensor_counter import in_units
from tools.plan import _search, _step_time
from tools.plan._estimate import at_rest
from tools.plan._gpus import COMMUNICATOR, GPUS, MARGIN, Gpu, find_gpu
from tools.plan._search import Job, Layout

_PROCESS = 0.4e9  # bytes of a CPU rank's Python and torch


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own options, and train.py's flags."""
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--ranks", type=int, default=1, metavar="N", help="in the whole job (default: 1)")
    add("--gpu", metavar="NAME", help=", ".join(gpu.name for gpu in GPUS) + "; or --device cpu")
    add("--memory-gb", type=float, metavar="X", help="of each rank (default: the GPU's)")
    add("--ranks-per-node", type=int, metavar="N", help="(default: as the GPU is usually sold)")
    add("--search", action="store_true", help="choose the layout's flags that you leave out")
    add("--json", type=Path, metavar="FILE", help="write the layouts there, the best first")
    args, flags = parser.parse_known_args(argv)
    for name in "ranks", "ranks_per_node":
        if (value := getattr(args, name)) is not None and not 1 <= value <= _search.MOST_RANKS:
            raise UsageError(f"{dashed(name)} is {value}, but must be 1 to {_search.MOST_RANKS}")
    if args.memory_gb is not None and not 0 < args.memory_gb < 1e9:
        raise UsageError(f"--memory-gb is {args.memory_gb}, but must be above 0 and below 1e9")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UsageError(f"cannot write {args.json}: give --json a file in a folder that exists")
    return args, flags


def _choose_gpu(args: argparse.Namespace, cfg: Config) -> tuple[Config, Gpu]:
    if cfg.device not in (("auto", "cuda") if args.gpu else ("cpu",)):
        raise UsageError("say what to plan for: either --gpu NAME (such as H100) or --device cpu")
    if args.gpu:
        gpu = find_gpu(args.gpu)
        if gpu is None:
            raise UsageError(
                f"--gpu {args.gpu} is not known: take the nearest of "
                f"{', '.join(gpu.name for gpu in GPUS)}, and give --memory-gb"
            )
        dtype = "bfloat16" if cfg.dtype == "auto" else cfg.dtype
        cfg = dataclasses.replace(cfg, device="cuda", dtype=dtype)
    else:
        cfg, here = devices.fit_hardware(cfg), args.ranks_per_node or args.ranks
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        machine = min([physical, *devices.memory_limits()])
        gpu = Gpu("CPU", max(0, machine / here - _PROCESS) / 1e9, 2, 1, per_node=here)
    gigabytes, per_node = args.memory_gb or gpu.gigabytes, args.ranks_per_node or gpu.per_node
    return cfg, gpu._replace(gigabytes=gigabytes, per_node=per_node)


def _describe_job(args: argparse.Namespace, flags: list[str]) -> Job:
    given = parse_flags(flags)
    (cfg, gpu), inherited = _choose_gpu(args, Config(**given)), None
    if cfg.init_from or cfg.branch_from:
        inherited, _ = inherit(cfg, given)
    if cfg.vocab_size is None:
        if cfg.data and not os.path.exists(cfg.data):
            raise UsageError(f"{cfg.data} is not here to tell its vocabulary: give --vocab-size")
        if cfg.data or cfg.mix:
            open_data(cfg, None)
        cfg.vocab_size = cfg.vocab_size or 256  # bytes
    return Job(cfg, given, inherited, args.ranks, gpu)


def _layouts(job: Job, searching: bool) -> list[Layout]:
    # If the search finds nothing that can be built, `settle` says why.
    layouts = (searching and _search.search(job)) or [_search.count(job, *job.settle())]
    check_experts(layouts[0].cfg, layouts[0].shape)
    return layouts


def _chosen(job: Job, layout: Layout) -> list[str]:
    """The flags that the plan adds to the user's."""
    words = []
    defaults = vars(Config()) | {"virtual_stages": 2 if layout.cfg.schedule == "interleaved" else 1}
    for name in _search.CHOICES:
        value = getattr(layout.cfg, name)
        if name not in job.given and value != defaults[name]:
            words += [dashed(name)] if value is True else [dashed(name), str(value)]
    return words


def _checkpoint_bytes(layout: Layout) -> int:
    plain = dataclasses.replace(layout.cfg, tp=1, cp=1, pp=1, ep=1, etp=1, virtual_stages=1)
    return round(at_rest(plain, layout.shape, 1, 0)[1])


def _host_bytes(layout: Layout) -> int:
    """The copy that a save writes from, on the rank where it is largest."""
    cfg, shape, world = layout.cfg, layout.shape, layout.world
    return round(max(at_rest(cfg, shape, world, stage)[1] for stage in range(cfg.pp)))


def _stages(layout: Layout) -> list[dict[str, int]]:
    """The fullest rank of each."""
    per_stage = len(layout.ranks) // layout.cfg.pp
    stages = []
    for first in range(0, len(layout.ranks), per_stage):
        rank = max(layout.ranks[first : first + per_stage], key=lambda rank: rank.peak)
        names = "weights", "gradients", "optimizer", "activations", "peak"
        stages.append({name: getattr(rank, name) for name in names})
    return stages


def _as_json(job: Job, layout: Layout, flags: list[str]) -> dict[str, Any]:
    return {
        "flags": shlex.join(flags + _chosen(job, layout)),
        "ranks": layout.world,
        "peak_bytes": layout.peak,
        "room_bytes": round(layout.room),
        "fits": layout.fits,
        "stages": _stages(layout),
        "bytes_per_step": layout.traffic,
        "idle_share": layout.idle,
        "floor_seconds": layout.floor,
        "save_host_bytes": _host_bytes(layout),
        "checkpoint_bytes": _checkpoint_bytes(layout),
    }


def _show(job: Job, layout: Layout) -> None:
    cfg, gpu, world = layout.cfg, job.gpu, layout.world
    parameters = count_parameters(layout.shape, cfg.seq_len)[0]
    saved = in_units(_checkpoint_bytes(layout))
    print(f"model    {parameters:,} parameters; a checkpoint takes {saved}")
    print(f"layout   {describe_layout(cfg, world)}" + ", recomputed" * cfg.recompute)
    stages = _stages(layout)
    print("stage" + "".join(f"{name:>13}" for name in stages[0]))
    for number, stage in enumerate(stages):
        print(f"{number:>5}" + "".join(f"{in_units(size):>13}" for size in stage.values()))

    margin = MARGIN if cfg.device == "cuda" else "10% and the copy that a save writes from"
    if cfg.device == "cuda" and (n := max(rank.communicators for rank in layout.ranks) - 1) > 0:
        margin += f", and {in_units(n * COMMUNICATOR)} for {n + 1} NCCL communicators"
    print(
        f"memory   {'fits' if layout.fits else 'DOES NOT FIT'}: {in_units(layout.peak)} of "
        f"{in_units(max(0, layout.room))} ({in_units(gpu.gigabytes * 1e9)} less {margin})"
    )
    on_host = _host_bytes(layout)
    print(
        f"saving   a rank copies {in_units(on_host)} to host memory, and a node "
        f"{in_units(on_host * min(world, gpu.per_node))}"
    )
    if sizes := [f"{axis} {in_units(n)}" for axis, n in layout.traffic.items()]:
        print(f"traffic  {', '.join(sizes)} in a step, from all ranks")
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
    launcher = f"torchrun --nproc-per-node {per_node}"
    if (nodes := layout.world // per_node) > 1:
        launcher += f" --nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint HEAD_NODE:29400"
    return f"{launcher} \\\n    train.py {shlex.join(flags + _chosen(job, layout))}"


def _plan() -> None:
    args, flags = _parse(sys.argv[1:])
    gc.freeze()  # or each of many collections would walk through all of torch
    job = _describe_job(args, flags)
    layouts = _layouts(job, args.search)
    best = layouts[0]
    if args.json:
        records = [_as_json(job, layout, flags) for layout in layouts]
        cli.write_json(args.json, records)
    if args.search and best.fits:
        print(f"{'floor':>9}{'peak':>10}  flags")
        for layout in layouts:
            chosen = " ".join(_chosen(job, layout))
            print(f"{layout.floor:7.3g} s{in_units(layout.peak):>10}  {chosen}")
        print()
    _show(job, best)
    if best.fits:
        print(f"\n{_command_line(job, best, flags)}")
    elif not args.search:
        print("\nAdd --search, and leave out the flags that it may choose.")
    elif larger := _search.on_more_ranks(job):
        print(f"\nNo layout fits on {job.world} ranks. On {larger.world} ranks this one would:")
        print(_command_line(job, larger, flags))
    else:
        print(
            f"\nNo layout fits, even on {_search.MOST_RANKS:,} ranks: leave more flags open, or "
            "lower --seq-len or the model's size."
        )


def main() -> NoReturn:
    cli.run(_plan)
