"""The opening lines of a launch: what it trains, and all that it keeps or changes."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from checkpoint import Json, TrainState
from support import hardware, probe, same_run
from support.admission import Start
from support.config import FIELDS, SHAPE, Config, dashed
from support.errors import listed
from support.manifests import old_config
from support.optimizers import learning_rate
from support.order import Order
from support.outline import check_tensors, count_parameters, outline
from support.rules import fill_in
from support.settings import Plan


def describe_layout(cfg: Config, world: int) -> str:
    text = f"dp {cfg.dp(world)} x cp {cfg.cp} x tp {cfg.tp} x pp {cfg.pp}"
    if cfg.pp > 1:
        text += f" ({cfg.schedule})"
    if cfg.n_expert:
        text += f", ep {cfg.ep} x etp {cfg.etp}"
    if cfg.shard_weights:
        text += ", ZeRO-3"
    text += f" on {cfg.device}, {cfg.dtype}"
    if cfg.bitwise:
        text += ", bitwise"
    n_micro = cfg.micro_batches(world)
    text += f"; {n_micro} x {cfg.micro_batch_size} sequences for each replica"
    waste = 1 - cfg.global_batch_size / (cfg.dp(world) * n_micro * cfg.micro_batch_size)
    if waste > 0:
        text += f", of which an uneven split wastes {waste:.0%}"
    return text


def of_the_run(start: Start, state: TrainState, world: int, most_held: int) -> Iterator[str]:
    """The lines about the model, the layout, the data and the steps. `most_held` is the largest
    number of parameters on any rank."""
    cfg, shape, data = start.plan
    total, trained, active = count_parameters(shape, cfg.seq_len)
    line = f"model   {total:,} parameters"
    if trained < total:
        line += f" ({trained:,} trainable)"
    line += f": {cfg.n_layer} layers of width {cfg.n_embd}, vocabulary {shape.vocab_size:,}"
    if cfg.n_expert:
        line += f", {cfg.n_expert} experts ({active:,} active)"
    yield line
    yield f"layout  {describe_layout(cfg, world)}; up to {most_held:,} parameters on a rank"

    order = Order(data.corpora, cfg.seq_len, start.old)
    end = state.consumed_train_samples + max(0, cfg.steps - state.step) * cfg.global_batch_size
    for number, (name, share, train, val, notes) in enumerate(data.corpora):
        source = f"{name} ({float(share):.1%})" if name else cfg.data or "Python's standard library"
        sizes = f"{train.length:,} training and {val.length:,} validation tokens"
        if train.packs_itself:
            sizes += f", {train.n_cut + val.n_cut:,} conversations cut"
        epochs = float(order.epochs(number, end))
        yield f"data    {source}, {data.tokenizer}: {sizes}; {epochs:.2f} epochs"
        for note in notes:
            yield f"        {note}"
    steps = f"{cfg.steps:,} steps of {cfg.global_batch_size} x {cfg.seq_len} tokens"
    yield f"run     {steps} with {cfg.optimizer} at {cfg.lr:g}, in {cfg.out_dir}"


def of_the_device(cfg: Config, flags: Json, plain_paths: list[str]) -> Iterator[str]:
    """The lines that name the fast paths that are not used, and warn of unused GPUs."""
    if plain_paths:
        yield f"plain   {', '.join(plain_paths)}: the faster equivalent differs or fails here"
    if cfg.device == "cpu" and flags.get("device") != "cpu" and torch.cuda.device_count():
        yield f"WARNING: running on the CPU, because {hardware.why_not_the_gpus()}"


def of_the_settings(start: Start, flags: Json, is_idle: bool) -> Iterator[str]:
    """The lines that say where the launch begins, which settings it keeps without having been given
    their flags, and which settings it changes."""
    cfg, old = start.plan.cfg, start.old
    if is_idle:
        yield "already finished; raise --steps to go on"
    elif old:
        yield f"{'resumed' if start.newest else 'branched'} from step {old['state']['step']}"

    inherited = {*start.request.settings, *(SHAPE if start.newest or start.parent else [])}
    names = [name for name in FIELDS if name in inherited and name not in flags]
    if kept := [_as_flag(name, cfg) for name in names if not _is_default(name, start.plan)]:
        yield f"kept    {', '.join(kept)}"
    if old is None:
        return

    for change in same_run.differences(old, start.about):
        if change.name != "stop_after":
            yield f"changed {change.in_words()}"
    step, before = old["state"]["step"], old_config(old)
    if 0 < step < cfg.steps:
        last_rate = learning_rate(before, step)
        if not math.isclose(last_rate, learning_rate(cfg, step), rel_tol=0.01):
            next_rate = learning_rate(cfg, step + 1)
            yield f"rate    the learning rate jumps from {last_rate:.3g} to {next_rate:.3g}"
    has_new_warmup = "warmup_steps" in flags and before.warmup_steps != cfg.warmup_steps
    if has_new_warmup and cfg.warmup_steps <= step:
        yield f"WARNING: --warmup-steps counts from step 0, so it has no effect after step {step}"


def _as_flag(name: str, cfg: Config) -> str:
    value = getattr(cfg, name)
    if isinstance(value, bool):
        return dashed(name if value else f"no_{name}")
    return f"{dashed(name)} {same_run.shown(value)}"


def _is_default(name: str, plan: Plan) -> bool:
    """Whether a new run with all the other settings would get this value without the flag."""
    cfg = plan.cfg
    without = fill_in(dataclasses.replace(cfg, **{name: getattr(Config, name)}))
    # `fill_in` does not know these two, which come from the model and from the data.
    defaults = {
        "head_dim": cfg.n_embd / cfg.n_head,
        "vocab_size": plan.data.tokenizer.about.get("size"),
    }
    return getattr(cfg, name) == defaults.get(name, getattr(without, name))


def of_the_code(start: Start, sources: dict[str, str]) -> Iterator[str]:
    """The source files that have changed since the last launch, or since the checkpoint."""
    earlier = start.last["sources"] if start.last else {}
    if earlier:  # older releases did not record them
        names = [name for name in sources | earlier if sources.get(name) != earlier.get(name)]
        if names:
            yield f"changed {', '.join(names)}, since the last launch"
    origin = start.newest or start.parent
    if origin is None:
        return
    path, manifest, _ = origin
    is_same = probe.is_same_source(path, manifest)
    if not is_same or (start.parent and not probe.is_same_model(path, manifest)):
        yield f"changed model.py, from {path.resolve() / 'model.py'}"
    net = outline(start.plan.shape, start.plan.cfg.seq_len)
    if fresh := check_tensors(path, manifest, net, may_add=True):
        yield f"new     these start fresh: {listed(fresh)}"
