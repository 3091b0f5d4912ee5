"""Run an exercise's check on ranks of its own, and put whatever goes wrong into a few lines."""

import contextlib
import functools
import pickle
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch.distributed as dist

from parallel import Group
from support.errors import RunError
from tools._common import collectives, launcher
from tools.exercise import _cutting, _judging
from tools.exercise._course import Exercise

_PATIENCE, _MOST_CPU = 2.5, 8  # seconds: in which no rank does anything, and that one may compute


def _explain(error: BaseException, path: Path) -> str:
    """An exception, at the student's own line."""
    frames = [x for x in traceback.extract_tb(error.__traceback__, 999) if x.filename == str(path)]
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, NotImplementedError) and frames and not error.args:
        return f"{frames[-1].name} is not written yet ({path.name}, line {frames[-1].lineno})."
    lines = [f"{path.name}, line {x.lineno}, in {x.name}:\n    {x.line}" for x in frames[-2:]]
    lines = lines or ["After your code had returned, what it left behind could not be used:"]
    return "\n".join([*lines, f"{type(error).__name__}: {str(error)[:400]}"])


def _give_up(*_: Any) -> None:
    raise TimeoutError(f"still computing after {_MOST_CPU} s: does every loop end?")


def _on_a_rank(exercise: Exercise, path: Path, folder: Path) -> list[str]:
    rank, world = dist.get_rank(), dist.get_world_size()
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU)
    _judging.state.folder = folder

    def note(phase: str, op: collectives.Op) -> Any:  # at once, as this rank may hang or crash
        _judging.state.events.append((phase, op))
        if phase != "wait":
            with open(folder / f"calls_{rank}", "ab") as file:
                pickle.dump([op], file)
        return contextlib.nullcontext()

    try:
        _cutting.put_in(exercise, path)
        with collectives.recording(watch=note):
            return list(exercise.check(Group("the group", rank, world, dist.new_group())))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        text = str(error) if isinstance(error, _judging.Wrong) else _explain(error, path)
        ops = Counter(id(op) for phase, op in _judging.state.events if phase in ("start", "wait"))
        if isinstance(error, _judging.Wrong) and 1 in ops.values():
            text += "\nThis rank has started a collective, and not waited for it."
        is_general = world == 1 or isinstance(error, NotImplementedError | SyntaxError)
        where = [] if is_general else [f"On rank {rank} of {world}."]
        case = [] if isinstance(error, NotImplementedError) else [_judging.state.case]
        raise RunError(f"{' '.join(where + case)}\n{text}".strip()) from None


def _calls(path: Path) -> collectives.Record:
    record = []
    with contextlib.suppress(FileNotFoundError, EOFError), open(path, "rb") as file:
        while True:
            record.append(pickle.load(file))
    return record


def grade(exercise: Exercise, path: Path) -> tuple[bool, str]:
    """Whether the answer passes, and the figures if it does, or else the first thing that fails."""
    lines = []
    for world in exercise.worlds:
        with tempfile.TemporaryDirectory() as name:
            task, error = functools.partial(_on_a_rank, exercise, path.absolute(), Path(name)), None
            try:
                lines += launcher.run(task, world, patience=_PATIENCE)
            except launcher.Stuck as stuck:
                error = str(stuck)
            except RunError as wrong:
                return False, str(wrong)
            # gloo forgives calls that NCCL would not, so a run that has ended is replayed too.
            records = [_calls(Path(name, f"calls_{rank}")) for rank in range(world)]
            if problem := collectives.replay(records) or error:
                advice = "\nEvery rank has to make the same calls, forward and backward."
                return False, f"On {world} rank(s), " + problem.replace("; ", ";\n") + advice
    return True, "\n".join({line.split(":")[0]: line for line in lines}.values())
