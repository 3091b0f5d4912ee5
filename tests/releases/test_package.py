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


def install(prefix, source, *options):
    """Returns the environment in which it is installed."""
    pip = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target"
    command = words([sys.executable], pip, [prefix, *options, source])
    subprocess.run(command, check=True, timeout=PATIENCE)
    path = os.pathsep.join([str(prefix / "bin"), sysconfig.get_path("scripts"), ENV["PATH"]])
    return ENV | {"PATH": path, "PYTHONPATH": f"{prefix}{os.pathsep}."}


def checkout(folder):
    ignored = shutil.ignore_patterns(".*", "out", "out-*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=ignored)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    env = install(folder / "site", checkout(folder / "source"))
    shutil.rmtree(folder / "source")
    return folder / "site", env


@pytest.fixture
def project(tmp_path):
    """A user's own, with all of our names."""
    (folder := tmp_path / "project" / "tools").mkdir(parents=True)
    for name in [
        "train",
        "model",
        "parallel",
        "checkpoint",
        "support",
        "tools/__init__",
        "tools/evaluate",
    ]:
        (folder.parent / f"{name}.py").write_text("print('the user\\'s', __name__)")
    return folder.parent


def output_of(env, folder, *command):
    return subprocess.check_output(
        words(*command), cwd=folder, env=env, text=True, timeout=PATIENCE
    )


def test_a_wheel_installs_one_package_and_trains_from_any_folder(installed, out):
    prefix, env = installed
    assert {*os.listdir(prefix)} == {"bin", "nanoshard", f"nanoshard-{support.VERSION}.dist-info"}
    assert (prefix / "nanoshard/tools/trace/page.html").exists()
    argv = words(TINY, MOE, ["--out-dir", out])
    Launch(2, argv, script="--no-python nanoshard", env=env).succeeds()
    assert_same_run(out, calm(2, MOE))


def test_the_package_and_a_users_project_leave_each_other_alone(installed, project):
    program = """
import model, tools.evaluate, torch
from nanoshard import checkpoint, model as ours, train
net = ours.Transformer(ours.ModelConfig(9, 1, 1, 1, 4, 4), 4)
assert train.Transformer is ours.Transformer and checkpoint.latest(".") is None
print(tuple(net(torch.zeros(1, 2, dtype=int)).shape))
"""
    lines = output_of(installed[1], project, [sys.executable, "-c", program]).splitlines()
    assert lines == [
        *(f"the user's {x}" for x in ("model", "tools", "tools.evaluate")),
        "(1, 2, 9)",
    ]
    assert (
        output_of(installed[1], project, "nanoshard --version") == f"nanoshard {support.VERSION}\n"
    )
    assert "user's" not in output_of(installed[1], project, "nanoshard-verify --n-layer 1")


def test_in_a_checkout_and_after_an_editable_install_the_edited_code_runs(installed, tmp_path):
    source = checkout(tmp_path / "source")
    editable = install(tmp_path / "site", source, "--editable")
    (source / "model.py").write_text("raise SystemExit(42)")
    for env, folder, command in [
        (installed[1], source, "nanoshard"),
        (installed[1], source / "configs", "nanoshard-verify"),
        (editable, tmp_path, "nanoshard-plan"),
    ]:
        assert subprocess.run([command], cwd=folder, env=env, timeout=PATIENCE).returncode == 42


@quick
def test_every_function_flag_and_file_that_the_docs_name_exists():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("tools/**/*.py"), *ROOT.glob("support/*.py")]
    code = "\n".join(path.read_text() for path in sources if not path.name.startswith("test_"))
    from torch.distributed.run import get_args_parser

    flags = {support.config.dashed(name) for name in support.config.FIELDS} | set(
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
            text = re.sub(r"(?m)^(\|[^|]*\|).*", r"\1", text)
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= flags, page
        for module, name in re.findall(
            r"`(train|model|parallel|checkpoint)\.(?!py\b|bin\b|txt\b|en\b|NAME)([\w.]+)[`(]", text
        ):
            assert functools.reduce(getattr, name.split("."), sys.modules[module]), page
        for tool in re.findall(r"\btools\.(\w+)", text):
            assert importlib.util.find_spec(f"tools.{tool}"), (page, tool)
        for path in re.findall(r"\b(?:configs|tools|docs|tests|support)/[\w./]*\w", text):
            assert (ROOT / path).exists(), (page, path)
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
