"""What the cases share: comparisons that say what is wrong, and budgets."""

import contextlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from parallel import Group
from tools._common.collectives import Op, Record

# It runs on every rank, and is given the group of all of them. It may return a picture to print.
Check = Callable[[Group], str | None]


class Wrong(Exception):
    """The message is for the student."""


class Case(NamedTuple):
    check: Check
    world: int


class Figure(NamedTuple):
    name: str
    value: int
    budget: int

    def __str__(self) -> str:
        return f"{self.name}: {self.value:,}, for a budget of {self.budget:,}"


CASES: dict[str, list[Case]] = defaultdict(list)  # by exercise, in the order of their source


def case(exercise: str, *worlds: int) -> Callable[[Check], Check]:
    """Makes a function a case of this exercise, once for each of these numbers of ranks."""

    def register(check: Check) -> Check:
        CASES[exercise] += [Case(check, world) for world in worlds]
        return check

    return register


class _State:
    """What is known of the case on this rank."""

    def __init__(self) -> None:
        self.folder = Path()  # which all ranks share
        self.log_file = Path()
        self.trial = ""  # what is being tried, to go before any failure
        self.record: Record = []  # the recorder's
        self.calls: list[Op] = []  # since the trial began
        self.under_way: dict[int, Op] = {}  # the calls that have not been waited for, by id

    @contextlib.contextmanager
    def watch(self, phase: str, op: Op) -> Iterator[None]:
        """For `collectives.recording`."""
        if phase != "wait":
            self.calls.append(op)
            if op is self.record[-1][-1]:  # a batch of sends and receives is logged as one
                self.log(self.record[-1])
        self.under_way[id(op)] = op
        yield
        if phase != "start":
            del self.under_way[id(op)]

    def log(self, entry: list[Op] | Figure) -> None:
        """For the grader, and at once, as this rank may hang or crash."""
        with open(self.log_file, "ab") as file:
            pickle.dump(entry, file)


state = _State()


def trying(trial: str) -> None:
    """Say what is tried next. Calls are counted from here."""
    state.trial = trial
    state.calls = []


def randn(*shape: int, seed: int = 0) -> Tensor:
    """The same on every rank."""
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def leaf(x: Tensor) -> Any:
    """A copy that gets a gradient of its own."""
    return x.detach().clone().requires_grad_()


def backward(y: Tensor, dy: Tensor) -> None:
    if not y.requires_grad:
        raise Wrong("The result has no gradient: autograd cannot see how it came from the input.")
    (y * dy).sum().backward()


def expect_shape(what: str, got: object, shape: torch.Size, advice: str = "") -> Tensor:
    wanted = f"{what} should be a tensor of shape {tuple(shape)}"
    if not isinstance(got, Tensor):
        raise Wrong(f"{wanted}, and is {got!r:.60}.\n{advice}")
    if got.shape != shape:
        raise Wrong(f"{wanted}, and has the shape {tuple(got.shape)}.\n{advice}")
    return got


def expect(what: str, got: object, wanted: Tensor, advice: str = "") -> None:
    got = expect_shape(what, got, wanted.shape, advice)
    if got.dtype == torch.float32 and wanted.dtype == torch.float64:
        raise Wrong(f"{what} is float32, and should be float64 like the input. Try `new_empty`.")
    got = got.detach().double().flatten()
    wanted = wanted.detach().double().flatten()
    is_right = torch.isclose(got, wanted, rtol=1e-8, atol=1e-10).tolist()
    if all(is_right):
        return
    first = is_right.index(False) if len(got) > 8 else 0
    lines = [f"{what} is wrong, from its element {first} on:" if first else f"{what} is wrong:"]
    for title, values in ("expected", wanted), ("got", got):
        numbers = "".join(f" {x:10.4g}" for x in values[first : first + 8])
        lines.append(f"    {title:9}{numbers}")
    if got.isnan().any():
        advice = f"A buffer has no values before its handle's `wait`: is one read sooner?\n{advice}"
    ratio = got.dot(wanted) / wanted.dot(wanted)
    if len(got) > 1 and abs(ratio) > 1e-3 and torch.allclose(got, wanted * ratio, 1e-6, 1e-9):
        lines.append(f"Every element is {ratio:.7g} times what it should be.")
    raise Wrong("\n".join([*lines, advice]))


def expect_all_waited(advice: str = "Every handle needs its `wait`.") -> None:
    if state.under_way:
        raise Wrong(advice)  # the grader adds the call and its line


def expect_calls_in(group: Group) -> None:
    for op in state.calls:
        if op.group != group.handle.group_name:
            raise Wrong(f"This call is not made in the group that you were given:\n    {op}")


def budget(name: str, value: float, most: float, advice: str) -> None:
    figure = Figure(name, round(value), round(most))
    state.log(figure)
    if figure.value > figure.budget:
        raise Wrong(f"Too many {figure}.\n{advice}")


def budget_of_bytes(most: float, advice: str) -> None:
    """For what this rank has sent since `trying`."""
    if most and not state.calls:
        raise Wrong("The checker saw no call, so it cannot count the bytes: use the task's calls.")
    sent = sum(sum(op.bytes_to(dist.get_rank()).values()) for op in state.calls)
    budget("bytes that a rank sends", sent, most, advice)
