"""Write each technique yourself, and have it graded on real ranks.

python -m tools.exercise                  list the exercises, and check those that are started
python -m tools.exercise start loss       write exercises/loss.py, with the task
python -m tools.exercise check loss       exit 0 if the answer is right, and 1 if not
python -m tools.exercise hint loss
python -m tools.exercise solution loss    print the book's answer
"""

import argparse
import shlex
import textwrap
from pathlib import Path
from typing import NoReturn

import torch

from support.errors import RunError, UsageError
from tools._common import cli
from tools.exercise import _cutting
from tools.exercise._course import COURSE, Exercise
from tools.exercise._grading import Grade, grade

_DEFAULT_FOLDER = Path("exercises")


def _name(word: str) -> str:
    """An exercise may be named by its file, too."""
    return Path(word).stem.replace("-", "_")


def _parse() -> argparse.Namespace:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="?", choices=["start", "check", "hint", "solution"])
    parser.add_argument("name", nargs="?", type=_name)
    parser.add_argument("--dir", type=cli.path, default=_DEFAULT_FOLDER, help="of the answers")
    parser.add_argument(
        "--json", type=cli.new_file, metavar="FILE", help="try every case, and write the grades"
    )
    args = parser.parse_intermixed_args()
    if args.command and args.name not in COURSE:
        raise UsageError(f"{args.command} needs one of these names: {', '.join(COURSE)}")
    if args.json and args.command not in (None, "check"):
        raise UsageError(f"{args.command} has no grades to write: leave out --json")
    return args


def _command(verb: str, name: str, folder: Path) -> str:
    command = f"python -m tools.exercise {verb} {name}"
    if folder == _DEFAULT_FOLDER:
        return command
    return f"{command} --dir {shlex.quote(str(folder))}"


def _start(exercise: Exercise, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = exercise.file_in(folder)
    if path.exists():
        raise UsageError(f"{path} exists: go on with it, or remove it to start again")
    path.write_text(_cutting.write_out(exercise, solved=False), encoding="utf-8")
    print(f"Write your answer in {path}, and then run: {_command('check', exercise.name, folder)}")


def _list(folder: Path, json_file: Path | None) -> None:
    grades = []
    for number, exercise in enumerate(COURSE.values(), 1):
        result = grade(exercise, folder, every_case=bool(json_file))
        grades.append(result)
        progress = "started" if result.started else ""
        if result.passed:
            progress = "passed"
        elif result.started and json_file:
            progress = f"{result.cases_passed} of {result.cases}"
        print(f"{number:2}  {exercise.name:15}{progress:9}{exercise.title}", flush=True)
    left = [result for result in grades if not result.passed]
    if left:
        following = max(left, key=lambda result: result.started)  # the first that is started
        verb = "check" if following.started else "start"
        print(f"\nNext: {_command(verb, following.name, folder)}")
    _write_grades(grades, json_file)


def _check(exercise: Exercise, folder: Path, json_file: Path | None) -> None:
    name = exercise.name
    result = grade(exercise, folder, every_case=bool(json_file))
    _write_grades([result], json_file)
    if not result.started:
        start = _command("start", name, folder)
        raise RunError(f"there is no {exercise.file_in(folder)} yet: run `{start}`")
    report = textwrap.indent(result.report, "  ")
    if not result.passed:
        print(f"{name} does not pass yet.\n{report}", flush=True)
        raise RunError(f"not passed; for a hint: {_command('hint', name, folder)}")
    print(f"{name} passes.\n{report}\n\nQuestion: {exercise.question}")


def _write_grades(grades: list[Grade], json_file: Path | None) -> None:
    if json_file:
        cli.write_json(json_file, [result.as_json() for result in grades])


def _exercise() -> None:
    args = _parse()
    torch.set_num_threads(1)  # a process that has started threads cannot be forked
    if args.command is None:
        _list(args.dir, args.json)
        return
    exercise = COURSE[args.name]
    if args.command == "check":
        _check(exercise, args.dir, args.json)
    elif args.command == "start":
        _start(exercise, args.dir)
    elif args.command == "hint":
        print(exercise.hint)
    else:
        print(_cutting.write_out(exercise, solved=True), end="")


def main() -> NoReturn:
    cli.run(_exercise)
