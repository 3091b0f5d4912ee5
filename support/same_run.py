"""Which run this is, and the refusal of a node or a launch that would make it another."""

import os
from typing import NamedTuple

from checkpoint import Checkpoint, Json, Manifest, Ranks
from support import bitwise, hardware, model_checks, optimizers, probe
from support.config import FIELDS, OF_A_LAUNCH, PARENTS, PATHS, dashed
from support.errors import UsageError, on_every_rank
from support.manifests import newest_manifest, old_config, origin_of, read_shape
from support.settings import Plan

# These settings change nothing in a run that has no steps left.
_IDLE = {"log_every", "save_every", "save_minutes", "keep_last", "keep_every"}


class Change(NamedTuple):
    """Something in which two descriptions of a run differ."""

    kind: str  # "flag", "data", "machine" or "code"
    name: str
    old: object
    new: object

    def in_words(self, form: str = "{old} -> {new}") -> str:
        """Such as "--lr 0.003 -> 0.001"."""
        labels = {"flag": dashed(self.name), "data": f"the {self.name} data"}
        label = labels.get(self.kind, f"the {self.name}")
        return f"{label} {form.format(old=shown(self.old), new=shown(self.new))}"


def shown(value: object) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def describe(plan: Plan) -> Manifest:
    """The run's settings, its data and what its model computes, as a manifest has them."""
    cfg, shape, data = plan
    inputs = shape, cfg.seq_len, cfg.dropout, data.packed
    model_checks.check_model(*inputs, str(hardware.device_of(cfg)), cfg.dtype)
    about = data.record | {"model": vars(shape), "config": cfg.flags()}
    about["tokenizer"] = data.tokenizer.about
    about["probe"] = probe.probe(*inputs, data.tokenizer.end_of_text)
    if optimizers.TORCH_OPTIMIZER:
        about["torch_optimizer"] = optimizers.name_of_torchs()
    if cfg.bitwise:
        about["bitwise"] = bitwise.conditions(cfg)
    return about


def _facts(about: Manifest) -> dict[tuple[str, str], object]:
    """What a description says, by kind and name, such as {("flag", "lr"): 0.003}. Data counts by
    its content, and not by its path."""
    shape = read_shape(about)
    flags = old_config(about).flags() | vars(shape) | {"head_dim": shape.head_dim}
    ignored = *PATHS, "head_width"
    facts = {("flag", name): value for name, value in flags.items() if name not in ignored}
    facts |= {("data", name): value for name, value in about["data"].items()}
    facts |= {("machine", name): about.get("bitwise", {}).get(name) for name in bitwise.MACHINE}
    facts["code", "optimizer"] = about.get("torch_optimizer", "the book's")
    return facts


def differences(old: Manifest, new: Manifest) -> list[Change]:
    """Everything in which two descriptions of a run differ, except the probe."""
    before, after = _facts(old), _facts(new)
    changes = [Change(*key, before.get(key), after.get(key)) for key in before | after]
    return [change for change in changes if change.old != change.new]


def agree_on(plan: Plan, ranks: Ranks) -> Manifest:
    """The description of this run, if every rank has the same as rank 0."""
    mine = on_every_rank(ranks, lambda: describe(plan))
    first, host = ranks.on_rank_0(lambda: (mine, os.uname().nodename))
    remedy = "give all nodes the same flags, data and code"

    def check() -> None:
        for change in differences(first, mine):
            if change.name not in ("timeout", "time_limit"):
                raise UsageError(f"{change.in_words('is {new}, but {old}')} on {host}: {remedy}")
        if not probe.agree(first["probe"], mine["probe"]):
            raise UsageError(f"model.py computes something else than on {host}: {remedy}")

    on_every_rank(ranks, check)
    return mine


def check_resume(own: Checkpoint, new: Manifest, given: Json, finished: Json | None) -> None:
    """Refuse to go on from the run's `own` checkpoint as the run `new`, which this launch was
    `given` some flags for. `finished` has the settings with which the run finished, if it has."""
    for flag in PARENTS:
        _check_parent(own, flag, given.get(flag))
    changes = differences(own.manifest, new)
    _refuse_other_weights(own, changes)
    needs_a_branch = [x for x in changes if x.kind == "data" or x.name == "seq_len"]
    if needs_a_branch:
        raise UsageError(
            f"{own.path.resolve()} is of a run with {_in_words(needs_a_branch)}: use a new "
            "--out-dir, with --init-from or --branch-from"
        )

    if finished and new["config"]["steps"] <= finished["steps"]:
        changes = differences(own.manifest | {"config": finished}, new)
        _refuse_without_steps(own, changes)
    _check_can_go_on(own, new)
    probe.check_code(own.path, own.manifest)


def check_branch(trunk: Checkpoint, new: Manifest, given: frozenset[str]) -> None:
    """Refuse to begin the run `new` as a branch of the checkpoint `trunk`, if it cannot continue
    from there. A branch may change the code. It may also change the data and the context length, if
    their flags are among those `given`."""
    # A branch of a fine-tune may repeat its trunk's command, --init-from included. That flag has
    # no effect on a branch, so it must not name another model than the trunk began with.
    _check_parent(trunk, "init_from", new["config"]["init_from"])
    changes = differences(trunk.manifest, new)
    _refuse_other_weights(trunk, changes)
    data = [change for change in changes if change.kind == "data"]
    if data and given.isdisjoint(["data", "val_data", "mix"]):
        raise UsageError(f"{trunk.path} is of a run with {_in_words(data)}: give --data")
    if new["config"]["steps"] <= trunk.state.step:
        _refuse_without_steps(trunk, changes)
    _check_can_go_on(trunk, new)


def _defines_the_weights(change: Change) -> bool:
    """Whether a run with this change would have had other weights or optimizer state all along."""
    return change.kind == "code" or (change.kind == "flag" and change.name in ("seed", "optimizer"))


def _in_words(changes: list[Change]) -> str:
    return ", ".join(change.in_words("{old} (now {new})") for change in changes)


def _refuse_other_weights(start: Checkpoint, changes: list[Change]) -> None:
    changes = [change for change in changes if _defines_the_weights(change)]
    if changes:
        raise UsageError(
            f"{start.path.resolve()} is of a run with {_in_words(changes)}: use a new --out-dir, "
            "with --init-from"
        )


def _refuse_without_steps(start: Checkpoint, changes: list[Change]) -> None:
    """Refuse changed settings for a run that has no steps left in which they could act. Otherwise a
    sweep over a setting would get the same run each time."""
    settings = FIELDS.keys() - OF_A_LAUNCH - _IDLE
    changes = [change for change in changes if change.kind == "flag" and change.name in settings]
    if changes:
        raise UsageError(
            f"{start.path.resolve()} is of a finished run with {_in_words(changes)}: raise "
            "--steps, or use a new --out-dir, with --init-from or --branch-from"
        )


def _check_parent(start: Checkpoint, flag: str, named: str | None) -> None:
    """Refuse an --init-from or --branch-from that the run did not begin with. These flags act only
    in the first launch. A later launch may repeat one if it names the same place, whatever is left
    there, or the same checkpoint, wherever that is now."""
    if named is None:
        return
    if origin := origin_of(start.manifest).get(flag):
        is_same_place = os.path.realpath(named) == os.path.realpath(origin["path"])
        # The default "none" keeps two missing checksums from comparing as equal.
        if is_same_place or newest_manifest(named).get("crc32", "none") == origin.get("crc32"):
            return
    raise UsageError(
        f"the run of {start.path.resolve()} did not have {dashed(flag)} {named}: leave that flag "
        "out to go on with it, or use a new --out-dir"
    )


def _check_can_go_on(start: Checkpoint, new: Manifest) -> None:
    """Refuse a run that ends before `start`, or a --bitwise one that would get other bits."""
    step, last_step = start.state.step, new["config"]["steps"]
    if last_step < step:
        raise UsageError(
            f"{start.path.resolve()} is past the run's end: raise --steps above {step}"
        )
    if "bitwise" in new and last_step > step:
        conditions = start.manifest.get("bitwise", {})
        changes = [x for x in differences(start.manifest, new) if x.name in conditions]
        if changes:
            what = ", ".join(change.in_words() for change in changes)
            raise UsageError(f"the bits depend on {what}: undo that, or use --no-bitwise")
