"""From what a launch was told to its one `Config`, the model's shape and the data."""

import dataclasses
import math
from fractions import Fraction
from typing import NamedTuple

from checkpoint import Checkpoint, Json, Manifest, TrainState
from model import ModelConfig
from support import bitwise, hardware, keeping, parents
from support.config import SHAPE, Config, dashed
from support.data import Data, open_data
from support.errors import UsageError
from support.keeping import Request
from support.manifests import fields_left_off, origin_of, read_shape
from support.memory import check_memory
from support.order import Order
from support.rules import default_micro_batch, fill_in, problems
from support.tokenizer import Tokenizer

MOST_EPOCHS = 3  # of a fine-tune that is given neither --steps nor --epochs


class Plan(NamedTuple):
    """Everything that is decided, and checked, before a model is built."""

    cfg: Config
    shape: ModelConfig
    data: Data


def resolve(given: Json, world: int) -> Plan:
    """For a tool: the plan of a new run with these flags, whatever --out-dir holds."""
    named = parents.named_by(given)
    parent = parents.peek(named) if named else None
    return make_plan(keeping.after_trunk(Request.of(given), parent), world, None, parent)


def make_plan(
    request: Request, world: int, own: Checkpoint | None, parent: Checkpoint | None
) -> Plan:
    """A run that can start on `world` ranks, or a UsageError. It goes on from its `own` checkpoint
    if it has one, and otherwise begins with its `parent`, if it has that."""
    told = request.settings
    start = own or parent
    is_fine_tune = own is None and parent is not None and "branch_from" not in told
    old: Manifest = {}  # of a run that goes on: this one, or its trunk
    base: Manifest = {}  # of a model that is fine-tuned
    shape = tokenizer = None
    if start:
        if is_fine_tune:
            base = start.manifest
            _check_fine_tune_has_data(told, base)
        elif "updates" in start.manifest:  # it has an optimizer's state, which an import lacks
            old = start.manifest
        else:
            raise UsageError(
                "that folder has an imported model: use it as --init-from, in a new run"
            )
        told, shape = inherit(told, start.manifest, is_own=own is not None)
        tokenizer = Tokenizer.load(start.manifest["tokenizer"], start.path)

    cfg = hardware.fit_hardware(Config(**told))
    _check(fill_in(dataclasses.replace(cfg, steps=0)), world)  # what we can, before any reading
    data = open_data(cfg, tokenizer, old, base)
    cfg = dataclasses.replace(
        cfg,
        vocab_size=data.vocab_size,
        steps=_steps(cfg, data, old, is_capped=is_fine_tune and "steps" not in told),
        threads=bitwise.choose_threads(request.threads),
    )
    cfg, shape = settle(cfg, shape, world)
    check_memory(cfg, shape, world)
    return Plan(cfg, shape, data)


def settle(cfg: Config, shape: ModelConfig | None, world: int) -> tuple[Config, ModelConfig]:
    """The settings with every default filled in, if they can be built. A model that has not
    inherited its `shape` gets that of the flags."""
    cfg = fill_in(cfg)
    _check(cfg, world)
    if shape is None:
        sizes = {name: getattr(cfg, name) for name in SHAPE if name != "head_dim"}
        is_usual = cfg.head_dim == cfg.n_embd / cfg.n_head
        shape = ModelConfig(**sizes, head_width=None if is_usual else cfg.head_dim)
    micro_batch_size = cfg.micro_batch_size or default_micro_batch(cfg, world)
    cfg = dataclasses.replace(cfg, head_dim=shape.head_dim, micro_batch_size=micro_batch_size)
    return cfg, shape


def _check(cfg: Config, world: int) -> None:
    if problem := next(problems(cfg, world), None):
        raise UsageError(problem)


def _check_fine_tune_has_data(told: Json, base: Manifest) -> None:
    """Refuse a fine-tune without --data or --mix, unless its base model was itself trained on the
    default data, Python's source."""
    theirs = base["config"]
    had_default_data = "data" in theirs and not (theirs["data"] or theirs.get("mix"))
    if not had_default_data and told.keys().isdisjoint(["data", "mix"]):
        raise UsageError("--init-from needs the data to fine-tune on: give --data")


def inherit(told: Json, manifest: Manifest, is_own: bool = False) -> tuple[Json, ModelConfig]:
    """The shape of the checkpoint that a launch starts from, with the few changes that its weights
    allow, and the settings with that shape in them."""
    flag = "branch_from" if "branch_from" in told else "init_from"
    remedy = "leave that flag out"
    if is_own:
        flag = "out_dir"
        remedy = "use a new --out-dir, or leave that flag out"

    shape = read_shape(manifest)
    free = []  # the parts of the shape that this launch may change
    if not is_own:
        free.append("rope_theta")  # no weight depends on it
    if flag == "init_from":
        free += fields_left_off(shape)  # such as the rank of a LoRA, whose weights start fresh
    shape = dataclasses.replace(shape, **{name: told[name] for name in free if name in told})

    inherited = {name: getattr(shape, name) for name in SHAPE}
    for name, theirs in inherited.items():
        if told.get(name, theirs) != theirs:
            raise UsageError(
                f"{dashed(flag)} has {dashed(name)} {theirs}, not {told[name]}: {remedy}"
            )
    imported = origin_of(manifest).get("imported", {}).get("config", {})
    if "router_aux_loss_coef" in imported:  # their balance loss is k times ours
        inherited["moe_aux_coef"] = imported["router_aux_loss_coef"] * shape.moe_top_k
    return inherited | told, shape


def _steps(cfg: Config, data: Data, old: Manifest, is_capped: bool) -> int:
    """The run's last step. With `is_capped`, --steps is a default that a small file cuts short."""
    state = TrainState(**old.get("state", {}))
    batch = cfg.global_batch_size
    n_windows = sum(len(corpus.train.windows) for corpus in data.corpora)
    steps = cfg.steps
    if cfg.epochs is not None:
        done = Order(data.corpora, cfg.seq_len, old).epochs(0, state.consumed_train_samples)
        # Going through str gives the decimal as written: 0.1 is 1/10, not the nearest float.
        epochs_left = Fraction(str(cfg.epochs)) - done
        steps = max(0, state.step + math.ceil(epochs_left * n_windows / batch))
    elif is_capped:
        steps = min(steps, max(1, MOST_EPOCHS * n_windows // batch))
    # Sample numbers are held in signed 64-bit integers.
    if state.consumed_train_samples + (steps - state.step) * batch >= 2**63:
        raise UsageError("the run would count past 2^63 samples: lower --steps")
    return steps
