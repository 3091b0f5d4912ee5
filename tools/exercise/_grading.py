"""Run each case on ranks of its own, and put whatever goes wrong into a few lines."""

import contextlib
import dataclasses
import functools
import importlib
import linecache
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, MutableSequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from parallel import Group
from support.errors import RunError
from tools._common import collectives, launcher
from tools.exercise import _swapping
from tools.exercise._course import Exercise
from tools.exercise._judging import Case, Figure, Wrong, expect_all_waited, state
from tools.exercise._late_results import late_results

_PATIENCE = 2.5  # seconds in which all ranks wait for each other
_MOST_CPU = 8  # seconds for which a rank may compute in one case
_RULE = (
    "Under NCCL's rules a call blocks until its partners make the matching one.\n"
    "So no rank may skip one, and two ranks may not both send first."
)

# --- On a rank -----------------------------------------------------------------------------------


def _quote(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}:\n    {frame.line}"


def _explain(error: BaseException, path: Path) -> str:
    """An exception, at the student's own line."""
    if isinstance(error, Wrong):
        calls = [f"Started, and not waited for: {op}" for op in state.under_way.values()]
        return "\n".join([str(error).strip(), *calls[:1]])
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error))
    summary = f"{type(error).__name__}: {str(error)[:400]}"
    stack = traceback.extract_tb(error.__traceback__, limit=999)
    frames = [frame for frame in stack if frame.filename == str(path)]
    if not frames:
        return f"After your code had returned, what it left behind could not be used:\n{summary}"
    last = frames[-1]
    if isinstance(error, NotImplementedError) and not error.args:
        return f"{last.name} is not written yet ({path.name}, line {last.lineno})."
    if isinstance(error, RecursionError):
        return (
            f"{_quote(last)}\n{last.name} calls itself without end. The book's own is taken out "
            "for this exercise, and its name now means yours: write it yourself."
        )
    return "\n".join([*map(_quote, frames[-2:]), summary])


def _give_up(*_: object) -> None:
    raise TimeoutError(f"still computing after {_MOST_CPU} s: does every loop end?")


def _follow(path: Path, last_lines: MutableSequence[int], rank: int) -> None:
    """Keep the number of the answer's latest line where it outlives a crash."""

    def trace(frame: FrameType, *_: object) -> Callable | None:
        if frame.f_code.co_filename != str(path):
            return None
        last_lines[rank] = frame.f_lineno
        return trace

    sys.settrace(trace)


def _on_a_rank(
    exercise: Exercise, case: Case, path: Path, folder: Path, last_lines: MutableSequence[int]
) -> str | None:
    rank = dist.get_rank()
    state.folder = folder
    state.log_file = folder / f"log_{rank}"
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU)
    os.fsync = os.fdatasync = lambda fd: None  # power cuts are simulated, so no disk is waited for
    me = Group("the group", rank, case.world, dist.new_group())
    delays = late_results() if exercise.is_from_nothing else contextlib.nullcontext()
    try:
        with delays, collectives.recording(watch=state.watch) as state.record:
            _swapping.put_in(exercise, path)
            _follow(path, last_lines, rank)
            picture = case.check(me)
            expect_all_waited()
            return picture
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        where = state.trial
        if case.world > 1:
            where = f"On rank {rank} of {case.world}. {where}"
        if isinstance(error, NotImplementedError | SyntaxError):
            where = ""
        raise RunError(f"{where}\n{_explain(error, path)}".strip()) from None


# --- In the grader's own process -----------------------------------------------------------------


@dataclasses.dataclass
class Grade:
    name: str
    started: bool
    cases: int
    cases_passed: int = 0
    report: str = ""  # the figures of a pass, or else the first thing that failed
    figures: dict[str, Figure] = dataclasses.field(default_factory=dict)  # by name

    @property
    def passed(self) -> bool:
        return self.cases_passed == self.cases

    def add(self, figure: Figure) -> None:
        """Of the figures with one name, keep one that is over its budget, or else the largest."""
        both = figure, self.figures.get(figure.name, figure)
        self.figures[figure.name] = max(both, key=lambda x: (x.value > x.budget, x.budget, x.value))

    def as_json(self) -> dict[str, Any]:
        figures = [figure._asdict() for figure in self.figures.values()]
        return vars(self) | {"passed": self.passed, "figures": figures}


def _read_log(path: Path, result: Grade) -> collectives.Record:
    """Returns a rank's calls, and adds its figures to the result."""
    record = []
    with contextlib.suppress(FileNotFoundError, EOFError), open(path, "rb") as file:
        while True:
            entry = pickle.load(file)
            if isinstance(entry, Figure):
                result.add(entry)
            else:
                record.append(entry)
    return record


def _run(exercise: Exercise, case: Case, path: Path, result: Grade) -> str | None:
    """Returns the case's picture, if it has one, or raises a RunError for the student."""
    last_lines: Any = multiprocessing.RawArray("i", case.world)
    picture = failure = None
    with tempfile.TemporaryDirectory() as folder:
        task = functools.partial(_on_a_rank, exercise, case, path, Path(folder), last_lines)
        try:
            picture = launcher.run(task, case.world, patience=_PATIENCE)
        except RunError as error:
            failure = error
        records = [_read_log(Path(folder, f"log_{rank}"), result) for rank in range(case.world)]

    if isinstance(failure, launcher.Crashed):
        number = last_lines[failure.rank]
        line = linecache.getline(str(path), number).strip()
        mismatch = collectives.replay(records, complete=False) or ""
        raise RunError(
            f"Rank {failure.rank} of {case.world} crashed. The last line of yours that it ran is "
            f"{path.name}, line {number}:\n    {line}\n{mismatch}".strip()
        )
    if failure and not isinstance(failure, launcher.Stuck):
        raise failure
    # gloo forgives calls that NCCL would not, so a case that has ended well is replayed too.
    problem = collectives.replay(records) or failure
    if problem:
        raise RunError(f"On {case.world} rank(s), {problem}.\n{_RULE}".replace("; ", ";\n"))
    return picture


def grade(exercise: Exercise, folder: Path, every_case: bool = False) -> Grade:
    """Without `every_case`, it stops at the first that fails."""
    path = exercise.file_in(folder).absolute()
    result = Grade(exercise.name, path.exists(), len(exercise.cases))
    if not result.started:
        return result
    # `y.backward(dy)` needs this, and it would take every rank of every case a second.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    picture = ""
    for case in exercise.cases:
        try:
            picture = _run(exercise, case, path, result) or picture
            result.cases_passed += 1
        except RunError as failure:
            result.report = result.report or str(failure)
            if not every_case:
                break
    if result.passed:
        lines = [
            f"cases passed: {result.cases} of {result.cases}",
            *map(str, result.figures.values()),
            picture,
        ]
        result.report = "\n".join(lines).strip()
    return result
