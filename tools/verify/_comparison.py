"""Compare the ranks' steps with the step of one process."""

import math
from itertools import chain

import torch
from torch import Tensor

from tools.verify._steps import Kind, Piece, Step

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
    "parameter's replicas: one that no rank splits takes `Group(), mesh.of_whole`. If it starts at "
    "0, the loss cannot show a fault in its forward pass yet, so look there too"
)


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
    for name, start, values in chain(*ranks):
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


def _logged_errors(expected: Step, ranks: list[Step]) -> dict[str, float]:
    """For each logged number, the largest relative error on any rank."""
    errors = {}
    for name in sorted(expected.metrics.keys() - {"step", "lr", "skipped"}):
        values = [rank.metrics.get(name, math.nan) for rank in ranks]
        errors[name] = max(_relative(value, expected.metrics[name]) for value in values)
    return errors


class Comparison:
    """The worst errors so far, and the first that was too large."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        # For a parameter, of its gradient and of its weight. For a logged number, just one.
        self.errors: dict[str, list[float]] = {}
        self.failure = ""
        self.bytes_per_step: dict[str, int] = {}
        self.in_bfloat16 = ""  # the worst error of that comparison, if there was one

    def add(self, step: int, expected: Step, ranks: list[Step]) -> None:
        found = {}
        for kind, wholes in expected.tensors.items():
            found[kind] = _errors(wholes, [rank.tensors[kind] for rank in ranks])
        logged = _logged_errors(expected, ranks)
        for name, error in (found[Kind.WEIGHTS] | found[Kind.BUFFERS]).items():
            self._keep_worst(name, [found[Kind.GRADS].get(name, 0.0), error])
        for name, error in logged.items():
            self._keep_worst(name, [error])

        # The gradients come first, and in the order of the backward pass.
        suspects: list[tuple[Kind | None, str, float]] = []
        for kind, errors in found.items():
            suspects += [(kind, f"{kind.value} {name}", error) for name, error in errors.items()]
        suspects += [(None, name, error) for name, error in logged.items()]
        last_right = "it is the backward pass's first"
        for its_kind, what, error in suspects:
            if error > self.tolerance:
                self.failure = f"{what} is wrong at step {step}: relative error {error:.1e}"
                if step == 1 and logged["loss"] > TOLERANCE:
                    self.failure += _FORWARD_DIFFERS
                elif step == 1 and its_kind is Kind.GRADS:
                    self.failure += _BACKWARD_DIFFERS.format(last_right)
                break
            last_right = f"so is {what}, just before it in the backward pass"

    def _keep_worst(self, name: str, row: list[float]) -> None:
        self.errors[name] = list(map(max, row, self.errors.get(name, row)))

    def add_bfloat16(self, exact: Step, rounded: Step, has_experts: bool) -> None:
        """Both steps have whole tensors."""
        grads = {name: values for name, _, values in rounded.tensors[Kind.GRADS]}
        floor = max(1e-3 * exact.metrics["grad_norm"], 1e-6)  # one near zero is all rounding
        errors = {"the loss": _relative(rounded.metrics["loss"], exact.metrics["loss"])}
        for name, _, whole in exact.tensors[Kind.GRADS]:
            error = (grads[name] - whole).norm() / whole.norm().clamp(min=floor)
            errors[f"the gradient of {name}"] = float(error.nan_to_num(math.inf))
        worst = max(errors, key=lambda what: errors[what])
        allowed = _BFLOAT16_TOLERANCE_WITH_EXPERTS if has_experts else _BFLOAT16_TOLERANCE
        self.in_bfloat16 = (
            f"in bfloat16 {worst} is furthest off: by {errors[worst]:.1%}, of {allowed:.0%} allowed"
        )
        if errors[worst] > allowed:
            self.failure = self.in_bfloat16


def all_state(step: Step, loose: dict[str, Tensor]) -> dict[str, Tensor]:
    """A rank's `loose_state` after a step, and all of that step, by what a message calls it."""
    state = dict(sorted(loose.items()))
    for kind, pieces in step.tensors.items():
        state |= {f"{kind.value} {name}": values for name, _, values in pieces}
    for name, value in step.metrics.items():
        state[name] = torch.tensor([value], dtype=torch.float64)
    return state


def what_a_resume_lost(calm: dict[str, Tensor], resumed: dict[str, Tensor], limit: float) -> str:
    """From one rank's `all_state`, without a resume before the step and with one."""
    for what, expected in calm.items():
        values = resumed.get(what, torch.empty(0))
        if _error(values, expected, max(_largest(expected), 1e-6)) > limit:
            return (
                f"{what} differs after a resume, so no checkpoint holds all the state: "
                "keep it in a persistent buffer of a layer, or in Optimizer.state"
            )
    return ""
