"""Compare the ranks' steps with the step of one process."""

import math
from typing import Any

import torch
from torch import Tensor

from tools.verify._steps import Piece, Step, joined

TOLERANCE = 1e-9
# In bfloat16: the norm of a gradient's error over the gradient's. Rounding also sends a few tokens
# to another expert, and each of those is an error of its whole size.
_BFLOAT16_TOLERANCE, _BFLOAT16_TOLERANCE_WITH_EXPERTS = 0.05, 0.3
_FORWARD_DIFFERS = (
    ". So is the loss, so the fault lies in the forward pass or the first weights: look for code "
    "that uses or mixes positions, draws random numbers, or takes a mean"
)
_BACKWARD_DIFFERS = (
    ". The loss is right, and {}. So look at that part of the backward pass, or at this "
    "parameter's replicas: one that no rank splits takes `Group(), mesh.of_whole`"
)
_TITLES = dict(grads="the gradient of", weights="the updated")
_TITLES |= dict(buffers="the buffer", optimizer="the optimizer's")


def _largest(x: Tensor) -> float:
    return float(x.double().abs().nan_to_num(0, 0).max()) if len(x) else 0.0


def _error(values: Tensor, expected: Tensor, scale: float) -> float:
    if values.shape != expected.shape:
        return math.inf
    if torch.equal(values, expected):
        return 0.0
    differences = (values.double() - expected.double()).where(values != expected, 0.0)
    error = float(differences.abs().max()) / scale
    return error if math.isfinite(error) else math.inf


def _errors(expected: list[Piece], ranks: list[list[Piece]]) -> dict[str, float]:
    """For each tensor, the largest difference on any rank over the largest true value. It is
    infinite if a piece is on no rank."""
    wholes = {name: values for name, _, values in expected}
    scales = {name: _largest(whole) for name, whole in wholes.items()}
    # A gradient that is zero in theory is rounding noise in practice, and has no relative error.
    floor = 1e-6 * max([1.0, *scales.values()])
    errors = dict.fromkeys(wholes, 0.0)
    unseen = {name: torch.ones(len(whole), dtype=torch.bool) for name, whole in wholes.items()}
    for name, start, values in (piece for pieces in ranks for piece in pieces):
        if name not in wholes:
            errors[name] = math.inf
            continue
        place = slice(start, start + len(values))
        unseen[name][place] = False
        error = _error(values, wholes[name][place], max(scales[name], floor))
        errors[name] = max(errors[name], error)
    return errors | {name: math.inf for name in wholes if unseen[name].any()}


def _relative(value: float, expected: float) -> float:
    error = abs(value - expected) / max(abs(expected), 1e-6)
    return error if math.isfinite(error) else math.inf


class Comparison:
    """The worst errors so far, and the first that was too large."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        # For a parameter, of its gradient and of its weight. For a logged number, just one.
        self.errors: dict[str, list[float]] = {}
        self.failure: str | None = None
        self.bytes_per_step: dict[str, int] = {}
        self.in_bfloat16 = ""  # the worst error of that comparison, if there was one

    def add(self, step: int, expected: Step, ranks: list[Step]) -> None:
        found = {}
        for kind in _TITLES:
            found[kind] = _errors(getattr(expected, kind), [getattr(rank, kind) for rank in ranks])
        numbers = {}
        for name in sorted(expected.metrics.keys() - {"step", "lr", "skipped"}):
            values = [rank.metrics.get(name, math.nan) for rank in ranks]
            numbers[name] = max(_relative(value, expected.metrics[name]) for value in values)
        for name, error in (found["weights"] | found["buffers"] | numbers).items():
            row = [error] if name in numbers else [found["grads"].get(name, 0.0), error]
            self.errors[name] = list(map(max, row, self.errors.get(name, row)))

        suspects = {f"{_TITLES[kind]} {n}": e for kind in found for n, e in found[kind].items()}
        last_right = "it is the backward pass's first"
        for what, error in (suspects | numbers).items():
            if error > self.tolerance and not self.failure:
                self.failure = f"{what} is wrong at step {step}: relative error {error:.1e}"
                if step == 1 and numbers["loss"] > TOLERANCE:
                    self.failure += _FORWARD_DIFFERS
                elif step == 1 and what.startswith(_TITLES["grads"]):
                    self.failure += _BACKWARD_DIFFERS.format(last_right)
            last_right = f"so is {what}, just before it in the backward pass"

    def add_bfloat16(self, exact: Step, ranks: list[Step], experts: bool) -> None:
        rounded: Any = joined(ranks)
        grads = {name: values for name, _, values in rounded.grads}
        floor = max(1e-3 * exact.metrics["grad_norm"], 1e-6)  # one near zero is all rounding
        errors = {"the loss": _relative(rounded.metrics["loss"], exact.metrics["loss"])}
        for name, _, whole in exact.grads:
            error = (grads[name] - whole).norm() / whole.norm().clamp(min=floor)
            errors[f"the gradient of {name}"] = float(error.nan_to_num(math.inf))
        worst = max(errors, key=errors.__getitem__)
        allowed = _BFLOAT16_TOLERANCE_WITH_EXPERTS if experts else _BFLOAT16_TOLERANCE
        extent = f"by {errors[worst]:.1%}, of {allowed:.0%} allowed"
        self.in_bfloat16 = f"in bfloat16 {worst} is furthest off: {extent}"
        self.failure = self.in_bfloat16 if errors[worst] > allowed else None


def what_a_resume_lost(step: Step, held: dict, again: Step, held_again: dict, limit: float) -> Any:
    """One rank's step and `loose_state`, without a resume before that step and with one."""
    pairs = {name: (held[name], held_again.get(name, torch.empty(0))) for name in sorted(held)}
    for kind, title in _TITLES.items():
        theirs = {name: values for name, _, values in getattr(again, kind)}
        for name, _, values in getattr(step, kind):
            pairs[f"{title} {name}"] = values, theirs.get(name, torch.empty(0))
    for name, value in step.metrics.items():
        numbers = torch.tensor([[value], [again.metrics.get(name, math.nan)]], dtype=torch.float64)
        pairs[name] = numbers[0], numbers[1]
    for what, (expected, values) in pairs.items():
        if _error(values, expected, max(_largest(expected), 1e-6)) > limit:
            remedy = "keep it in a persistent buffer of a layer, or in Optimizer.state"
            return f"{what} differs after a resume, so no checkpoint holds all the state: {remedy}"
    return None
