"""Draw the pictures in docs/ from the real schedules, shards and runs."""

import json
import math
import tempfile
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import parallel
from model import ModelConfig, Transformer
from support.config import Config
from support.errors import UsageError
from tools._common import cli
from tools.bench._contenders import launch

_BLUE = "#3b78b5"
_PALE_BLUE = "#a9c8e8"
_ORANGE = "#d9822b"
_GREEN = "#3d9970"
_PURPLE = "#8e6bb3"
_GREY = "#777777"


def _with_legend(figure: Figure, labels: dict[str, str], where: str) -> Figure:
    handles = [Patch(color=colour, label=text) for colour, text in labels.items()]
    figure.legend(handles=handles, loc=where, ncols=len(labels), frameon=False)
    return figure


def _schedules() -> Figure:
    figure, panels = plt.subplots(4, figsize=(10, 6.6), sharex=True, layout="constrained")
    colours = {"F": _BLUE, "B": _ORANGE, "W": _GREEN}
    for name, panel in zip(("gpipe", "1f1b", "interleaved", "zero-bubble"), panels, strict=True):
        virtual = 2 if name == "interleaved" else 1
        ticks = parallel.timeline(parallel.make_schedule(name, 4, 8, virtual))
        for (kind, chunk, micro), when in ticks.items():
            stage = chunk % 4
            left = when.start / virtual  # smaller chunks take less time
            width = len(when) / virtual
            alpha = 1 if chunk == stage else 0.6
            panel.barh(
                stage, width, 0.95, left, color=colours[kind], alpha=alpha, edgecolor="white"
            )
            panel.text(left + width / 2, stage, micro, ha="center", va="center", c="w", size=8)
        end = max(when.stop for when in ticks.values())
        idle = 1 - sum(map(len, ticks.values())) / (4 * end)
        panel.set_title(f"{name}: idle for {idle:.0%} of the step", loc="left")
        panel.set(yticks=range(4), ylabel="stage", ylim=(3.5, -0.5))
    panels[-1].set_xlabel("time, in forward passes of a stage (pale: a stage's second chunk)")
    labels = {_BLUE: "forward", _ORANGE: "backward", _GREEN: "weight gradient, postponed"}
    return _with_legend(figure, labels, "outside upper right")


def _layout() -> Figure:
    shape = ModelConfig(256, 2, 4, 4, 64, 128, n_expert=4, moe_every=2)
    meta = torch.device("meta")
    whole = parallel.shards_of(Transformer(shape, 8, parallel.Mesh(meta)))
    left_out = ".key", ".value", ".gate", ".down"  # each is split as its neighbour is
    shown = [shard.name for shard in whole if not shard.name.endswith(left_out)]
    figure, panels = plt.subplots(1, 8, figsize=(10, 4.8), sharey=True, layout="constrained")
    for rank, panel in enumerate(panels):
        mesh = parallel.build_mesh(Config(tp=2, pp=2, ep=2), rank, 8, meta, tuple)
        layers = Transformer(shape, 8, mesh).layers
        panel.barh(range(len(shown)), 1, color="#eeeeee")
        for share in parallel.DataParallel(layers, torch.float32, False, parallel.Bucket).shares:
            shard = share.shard
            if shard.name in shown:
                row = shown.index(shard.name)
                size = math.prod(shard.shape)
                panel.barh(
                    row, shard.param.numel() / size, left=shard.start / size, color=_PALE_BLUE
                )
                panel.barh(row, len(share.weights) / size, left=share.start / size, color=_BLUE)
        where = f"pp {mesh.pp.rank}, dp {mesh.dp.rank}\ntp {mesh.tp.rank}, ep {mesh.ep.rank}"
        panel.set_title(f"rank {rank}\n{where}", size=9)
        panel.set(xticks=[], xlim=(0, 1), yticks=range(len(shown)), yticklabels=shown)
        panel.set(ylim=(len(shown) - 0.5, -0.5), frame_on=False)
        panel.tick_params(length=0, labelsize=9)
    labels = {_PALE_BLUE: "rows that it holds", _BLUE: "of those, what it updates and saves"}
    return _with_legend(figure, labels, "outside lower right")


def _losses(scratch: Path, *launches: tuple[int, str]) -> np.ndarray:
    """One run, made by these launches in turn. All but the last stop at step 34."""
    flags = (
        "--steps 60 --warmup-steps 5 --n-layer 2 --n-embd 32 --seq-len 32 --n-expert 4 "
        "--global-batch-size 8 --dropout 0.1 --dtype float64 --device cpu --eval-tokens 32"
    )
    out = Path(tempfile.mkdtemp(dir=scratch))
    for number, (ranks, layout) in enumerate(launches, 1):
        stop = "" if number == len(launches) else "--stop-after 34"
        launch(ranks, [*f"train.py {flags} {layout} {stop}".split(), "--out-dir", str(out)])
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["loss"] for line in lines])


def _same_run() -> Figure:
    runs = {
        "dp 2": [(2, "")],
        "tp 2 x pp 2, zero-bubble": [(4, "--tp 2 --pp 2 --schedule zero-bubble")],
        "dp 2 x tp 2 x pp 2, ep 2": [(8, "--tp 2 --pp 2 --ep 2")],
        "pp 2, stopped at step 34, resumed as ep 2": [(2, "--pp 2"), (2, "--ep 2")],
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        alone = _losses(Path(folder), (1, ""))
        steps = np.arange(1, len(alone) + 1)
        left.plot(steps, alone, c=_GREY, lw=1.5, label="one process")
        for number, (label, launches) in enumerate(runs.items()):
            losses = _losses(Path(folder), *launches)
            style = {"c": (_BLUE, _GREEN, _PURPLE, _ORANGE)[number], "marker": "os^D"[number]}
            left.plot(steps, losses, ls="", ms=4, markevery=(number, 4), label=label, **style)
            difference = np.abs(losses / alone - 1).clip(1e-17)  # which the axis calls 0
            right.semilogy(steps, difference, ls="", ms=3, **style)
    right.axhline(1e-9, c=_GREY, ls="--")
    right.text(1, 1.6e-9, "what the tests allow", c=_GREY)
    left.set(xlabel="step", title="Loss (float64, with experts and dropout)")
    right.set(xlabel="step", title="Relative difference from one process", ylim=(4e-18, 1e-7))
    right.set_yticks([1e-17, 1e-15, 1e-12, 1e-9], ["0", "1e-15", "1e-12", "1e-9"])
    left.legend(frameon=False)
    return figure


def _race(results: Path) -> Figure:
    figure, panel = plt.subplots(figsize=(8, 3.6), layout="constrained")
    contenders = json.loads(results.read_text())["loss"].items()
    for (who, runs), colour in zip(contenders, (_ORANGE, _BLUE), strict=False):
        for run in runs:
            seconds, losses = np.array(run["curve"]).T
            smooth = np.convolve(losses, np.ones(20) / 20, "valid")
            panel.plot(seconds[19:], smooth, c=colour, lw=1, label=who if run is runs[0] else None)
            panel.plot(run["seconds"], run["val_loss"], "o", c=colour, mec="black")
    panel.axhline(1.88, c=_GREY, ls="--", lw=1, label="1.88")
    panel.set(xlabel="seconds since the process started", xlim=0, ylim=(1.6, 2.8))
    panel.set_title("Training loss (mean of 20 steps); dots are validation loss", loc="left")
    panel.legend(frameon=False)
    return figure


def _draw() -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("names", nargs="*", help="schedules, layout, same_run, race (default: all)")
    parser.add_argument("--out", type=cli.path, default=Path("docs"), help="(default: docs)")
    parser.add_argument("--json", type=cli.path, help="from `tools.bench loss`; `race` needs it")
    args = parser.parse_args()
    figures = {"schedules": _schedules, "layout": _layout, "same_run": _same_run}
    if args.json:
        figures["race"] = lambda: _race(args.json)
    if not set(args.names) <= set(figures):
        raise UsageError(f"choose among {', '.join(figures)}; `race` needs --json")
    plt.switch_backend("agg")
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 11}
    args.out.mkdir(exist_ok=True)
    for name in args.names or figures:
        figures[name]().savefig(args.out / f"{name}.png", dpi=110)
        print(args.out / f"{name}.png")


def main() -> NoReturn:
    cli.run(_draw)


if __name__ == "__main__":
    main()
