"""The package and its docs."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from tensorboard.backend.event_processing import event_accumulator

import support
from harness import (
    ENV,
    MOE,
    PATIENCE,
    ROOT,
    TINY,
    Launch,
    assert_same_run,
    calm,
    metrics,
    quick,
    words,
)


@quick
def test_the_book_and_support_alone_learn_from_pythons_own_source(tmp_path):
    for name in "train.py", "model.py", "parallel.py", "checkpoint.py":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "support", tmp_path / "support")
    flags = "train.py --steps 60 --warmup-steps 5 --n-layer 1 --n-embd 64 --device cpu"
    env = {name: value for name, value in ENV.items() if name != "PYTHONPATH"}
    subprocess.run(
        [sys.executable, *flags.split()], cwd=tmp_path, env=env, check=True, timeout=PATIENCE
    )
    lines = metrics(tmp_path / "out")
    assert [line["step"] for line in lines] == list(range(1, 61))
    assert lines[0]["loss"] > 5 and lines[-1]["val_loss"] < 2.8
    tags = event_accumulator.EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Tags()
    names = "loss", "grad_norm", "lr", "tokens_per_s", "memory_mb"
    assert set(tags["scalars"]) == {"val/loss", *(f"train/{name}" for name in names)}
    assert tags["tensors"] == ["config"]


def test_a_wheel_trains_from_any_folder(tmp_path):
    ignored = shutil.ignore_patterns(".*", "out*", "build", "*.egg-info", "__pycache__")
    source, prefix = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    pip = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target"
    subprocess.run(words([sys.executable], pip, [prefix, source]), check=True, timeout=PATIENCE)
    path = os.pathsep.join([str(prefix / "bin"), sysconfig.get_path("scripts"), ENV["PATH"]])
    env = {"PATH": path, "PYTHONPATH": str(prefix)}
    Launch(
        2,
        words(TINY, MOE, ["--out-dir", tmp_path / "out"]),
        script="--no-python nanoshard",
        env=env,
    ).succeeds()
    assert_same_run(tmp_path / "out", calm(2, MOE))
    assert len(list(prefix.glob("bin/nanoshard*"))) == 8
    assert (prefix / "tools/trace/page.html").exists()


@quick
def test_every_function_flag_and_file_that_the_docs_name_exists():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("tools/**/*.py"), *ROOT.glob("support/**/*.py")]
    code = "\n".join(path.read_text() for path in sources if not path.name.startswith("test_"))
    from torch.distributed.run import get_args_parser

    flags = {support.config.flags.dashed(name) for name in support.config.flags.FIELDS} | set(
        re.findall(r'"(--[\w-]+)"', code)
    )
    flags |= get_args_parser()._option_string_actions.keys()
    flags |= set(re.findall(r"#SBATCH (--[\w-]+)", (ROOT / "configs/slurm.sh").read_text()))
    flags |= {"--no-moe-norm-gates", "--no-compile"}  # argparse makes them
    flags |= {"--logdir"}  # TensorBoard's
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert len(pages) >= 5
    for page in pages:
        text = page.read_text()
        if page.name == "flags.md":  # only the first column of its table is ours
            text = re.sub(r"(?m)^(\|[^|]*\|).*", r"\1", text).split("An unknown flag")[0]
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= flags, page
        for module, name in re.findall(
            r"`(train|model|parallel|checkpoint)\.(?!py\b|bin\b|NAME)([\w.]+)[`(]", text
        ):
            assert functools.reduce(getattr, name.split("."), sys.modules[module]), page
        for tool in re.findall(r"\btools\.(\w+)", text):
            assert importlib.util.find_spec(f"tools.{tool}"), (page, tool)
        for path in re.findall(r"\b(?:configs|tools|docs|tests|support)/[\w./]*\w", text):
            assert (ROOT / path).exists(), (page, path)
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)


@quick
def test_each_foreign_flag_in_the_docs_table_gets_an_error_that_names_ours():
    rows = re.findall(r"(?m)^\| (`.*) \|$", (ROOT / "docs/flags.md").read_text())
    assert len(rows) > 25
    for ours, *theirs in (row.split(" | ") for row in rows):
        for flag in re.findall(r"`(--[\w.-]+)", " ".join(theirs)):
            if flag[2:].replace("-", "_") not in support.config.flags.FIELDS:
                with pytest.raises(support.errors.UsageError) as refusal:
                    support.config.flags.parse_flags([flag])
                assert re.search(r"--[\w-]+", ours)[0] in str(refusal.value).split(": ")[1], flag
