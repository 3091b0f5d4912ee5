"""What the checks share: comparisons that say what is wrong, and budgets."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Wrong(Exception):
    """The message is for the student."""


@dataclasses.dataclass
class _State:
    """Of this rank's check."""

    folder: Path = Path()  # which all ranks share
    case: str = ""  # what is being tried, to go before any failure
    events: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # calls and waits

    def sent(self) -> float:
        """This rank's bytes, in this case."""
        calls = (op for phase, op in self.events if phase in ("start", "call"))
        return sum(sum(op.bytes_to(dist.get_rank()).values()) for op in calls)


state = _State()


def trying(case: str) -> None:
    """A new case begins, and its bytes are counted from here."""
    state.case, state.events = case, []


def random(*shape: int, seed: int = 0) -> Tensor:
    """The same on every rank."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def leaf(x: Tensor) -> Any:
    return x.detach().clone().requires_grad_()


def expect(what: str, got: Any, wanted: Any, advice: str = "") -> None:
    if not torch.is_tensor(got) or got.shape != wanted.shape:
        found = f"has the shape {tuple(got.shape)}" if torch.is_tensor(got) else f"is {got!r:.60}"
        raise Wrong(f"{what} should be a tensor of shape {tuple(wanted.shape)}, and {found}.")
    if (got.dtype, wanted.dtype) == (torch.float32, torch.float64):
        raise Wrong(f"{what} is float32, and should be float64 like the input. Try `new_empty`.")
    got, wanted = got.detach().double().flatten(), wanted.detach().double().flatten()
    if (is_right := torch.isclose(got, wanted, rtol=1e-8, atol=1e-10)).all():
        return
    first = int((~is_right).nonzero()[0]) if len(got) > 8 else 0
    lines = [f"{what} is wrong" + f", from its element {first} on" * (first > 0) + ":"]
    for title, values in ("expected", wanted), ("got", got):
        numbers = "".join(f" {x:10.4g}" for x in values[first : first + 8].tolist())
        lines.append(f"    {title:9}{numbers}" + " ..." * (first + 8 < len(got)))
    ratio = got.dot(wanted) / wanted.dot(wanted)
    if len(got) > 1 and abs(ratio) > 1e-3 and torch.allclose(got, wanted * ratio, 1e-6, 1e-9):
        lines.append(f"Every element is {ratio:.7g} times what it should be.")
    raise Wrong("\n".join([*lines, advice]).strip())


def backward(y: Tensor, dy: Tensor) -> None:
    if not y.requires_grad:
        raise Wrong("The result has no gradient: autograd cannot see how it came from the input.")
    (y * dy).sum().backward()


def budget(what: str, figure: float, most: float, advice: str) -> str:
    line = f"{what}: {figure:,.0f}, for a budget of {most:,.0f}"
    if figure > most:
        raise Wrong(f"{line[0].upper()}{line[1:]}.\n{advice}")
    return line
