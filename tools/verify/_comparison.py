"""Compare the ranks' steps with the step of one process."""

import math

import torch
from torch import Tensor

from tools.verify._steps import Piece, Step

TOLERANCE = 1e-9
# In bfloat16: the norm of a gradient's error over the gradient's. Rounding also sends a few tokens
# to another expert, and each of those is an error of its whole size.
_BFLOAT16_TOLERANCE, _BFLOAT16_TOLERANCE_WITH_EXPERTS = 0.05, 0.3
_FORWARD_DIFFERS = (
    ". So is the loss, so the fault lies in the forward pass or the first weights: look for code "
    "that uses or mixes positions, draws random numbers, or takes a mean"
)
_BACKWARD_DIFFERS = (
    ". The loss is right, so look at the backward pass or at this parameter's replicas: one that "
    "no rank splits takes `Group(), mesh.of_whole`"
)
_TITLES = {
    "grads": "the gradient of",
    "weights": "the updated",
    "buffers": "the buffer",
    "optimizer": "the optimizer's",
}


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
        self._tolerance = tolerance
        self.errors: dict[str, tuple[float, float]] = {}  # of each gradient, and of its weight
        self.numbers: dict[str, float] = {}  # of the loss, the gradient's norm and the like
        self.failure: str | None = None

    def add(self, step: int, expected: Step, ranks: list[Step]) -> None:
        found = {
            kind: _errors(getattr(expected, kind), [getattr(rank, kind) for rank in ranks])
            for kind in _TITLES
        }
        for name, error in (found["weights"] | found["buffers"]).items():
            grad, weight = self.errors.get(name, (0.0, 0.0))
            self.errors[name] = max(grad, found["grads"].get(name, 0.0)), max(weight, error)
        for name in sorted(expected.metrics.keys() - {"step", "lr", "skipped"}):
            values = [rank.metrics.get(name, math.nan) for rank in ranks]
            worst = max(_relative(value, expected.metrics[name]) for value in values)
            self.numbers[name] = max(self.numbers.get(name, 0.0), worst)

        suspects = {f"{_TITLES[kind]} {n}": e for kind in found for n, e in found[kind].items()}
        for what, error in (suspects | self.numbers).items():
            if error > self._tolerance and not self.failure:
                self.failure = f"{what} is wrong at step {step}: relative error {error:.1e}"
                if step == 1 and self.numbers["loss"] > max(self._tolerance, 1e-9):
                    self.failure += _FORWARD_DIFFERS
                elif step == 1 and what.startswith(_TITLES["grads"]):
                    self.failure += _BACKWARD_DIFFERS


def what_a_resume_lost(
    step: Step,
    held: dict[str, Tensor],
    again: Step,
    held_again: dict[str, Tensor],
    tolerance: float,
) -> str | None:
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
        if _error(values, expected, max(_largest(expected), 1e-6)) > tolerance:
            return (
                f"{what} differs after a resume, so the run has state that no checkpoint holds: "
                "keep it in a persistent buffer of a layer, or in Optimizer.state"
            )
    return None


def judge_bfloat16(exact: Step, ranks: list[Step], experts: bool) -> tuple[str, str | None]:
    """The worst error in words, and the same as a failure if it is too large."""
    wholes = {name: values for name, _, values in exact.grads}
    found = {name: whole.new_full(whole.shape, math.nan) for name, whole in wholes.items()}
    for name, start, values in (piece for rank in ranks for piece in rank.grads):
        found[name][start : start + len(values)] = values
    floor = max(1e-3 * exact.metrics["grad_norm"], 1e-6)  # a gradient near zero is all rounding
    errors = {"the loss": _relative(ranks[0].metrics["loss"], exact.metrics["loss"])}
    for name, whole in wholes.items():
        error = float((found[name] - whole).norm()) / max(float(whole.norm()), floor)
        errors[f"the gradient of {name}"] = error if math.isfinite(error) else math.inf
    worst = max(errors, key=lambda name: errors[name])
    allowed = _BFLOAT16_TOLERANCE_WITH_EXPERTS if experts else _BFLOAT16_TOLERANCE
    verdict = (
        f"in bfloat16 {worst} is furthest off: by {errors[worst]:.1%}, of {allowed:.0%} allowed"
    )
    return verdict, verdict if errors[worst] > allowed else None
