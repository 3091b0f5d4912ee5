"""Write the book's functions yourself, and have them graded on real ranks.

python -m tools.exercise                  list the exercises, and check those that are started
python -m tools.exercise start loss       write exercises/loss.py, with the task
python -m tools.exercise check loss       exit 0 if the answer is right, and 1 if not
python -m tools.exercise hint loss
python -m tools.exercise solution loss    print the book's answer
"""

import argparse
import textwrap
from pathlib import Path
from typing import Any, NoReturn

import torch

from support.errors import RunError, UsageError
from tools._common import cli
from tools.exercise import _cutting, _grading
from tools.exercise._course import COURSE, Exercise


def _parse() -> argparse.Namespace:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="?", choices=["start", "check", "hint", "solution"])
    parser.add_argument("name", nargs="?", type=lambda x: Path(x).stem.replace("-", "_"))
    parser.add_argument("--dir", type=cli.path, default="exercises", help="where the answers are")
    parser.add_argument("--json", type=cli.new_file, metavar="FILE", help="write the grades here")
    args = parser.parse_intermixed_args()
    if args.command and args.name not in COURSE:
        raise UsageError(f"{args.command} needs one of these names: {', '.join(COURSE)}")
    if args.json and args.command not in (None, "check"):
        raise UsageError(f"{args.command} has no grades to write: leave out --json")
    return args


def _command(verb: str, exercise: Exercise, folder: Path) -> str:
    elsewhere = f" --dir {folder}" * (folder != Path("exercises"))
    return f"python -m tools.exercise {verb} {exercise.name}{elsewhere}"


def _start(exercise: Exercise, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text, path = _cutting.write_out(exercise, solved=False), folder / f"{exercise.name}.py"
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists: go on with it, or remove it to start again") from None
    print(f"Write your answer in {path}, and then run: {_command('check', exercise, folder)}")


def _grade(exercise: Exercise, folder: Path) -> dict[str, Any]:
    path = folder / f"{exercise.name}.py"
    passed, report = _grading.grade(exercise, path) if path.exists() else (False, "")
    return {"name": exercise.name, "started": path.exists(), "passed": passed, "report": report}


def _list(folder: Path) -> list[dict[str, Any]]:
    grades = []
    for number, exercise in enumerate(COURSE.values(), 1):
        grades.append(grade := _grade(exercise, folder))
        state = "passed" if grade["passed"] else "started" * grade["started"]
        print(f"{number:2}  {exercise.name:15}{state:9}{exercise.title}", flush=True)
    for grade in [grade for grade in grades if not grade["passed"]][:1]:
        verb = "check" if grade["started"] else "start"
        print(f"\nNext: {_command(verb, COURSE[grade['name']], folder)}")
    return grades


def _check(exercise: Exercise, folder: Path) -> dict[str, Any]:
    if not (grade := _grade(exercise, folder))["started"]:
        remedy = f"run `{_command('start', exercise, folder)}`"
        grade["report"] = f"There is no {folder / exercise.name}.py yet: {remedy}."
    print(f"{exercise.name} {'passes' if grade['passed'] else 'does not pass yet'}.")
    print(textwrap.indent(grade["report"], "  "), flush=True)
    return grade


def _exercise() -> None:
    args, grades = _parse(), []
    torch.set_num_threads(1)  # a process that has started threads cannot be forked
    if args.command is None:
        grades = _list(args.dir)
    elif args.command == "check":
        grades = [_check(COURSE[args.name], args.dir)]
    elif args.command == "start":
        _start(COURSE[args.name], args.dir)
    elif args.command == "hint":
        print(COURSE[args.name].hint)
    else:
        print(_cutting.write_out(COURSE[args.name], solved=True), end="")
    if args.json:
        cli.write_json(args.json, grades)
    if args.command == "check" and not grades[0]["passed"]:
        raise RunError(f"not passed; for a hint: {_command('hint', COURSE[args.name], args.dir)}")


def main() -> NoReturn:
    cli.run(_exercise)
