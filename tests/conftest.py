import math
import sys

import pytest
import torch

import support.model_checks
import support.outline
import support.probe
from harness import Job, new_tokenizer

torch.set_num_threads(1)  # the models are tiny, and threads that wait for a busy core are slow


def pytest_addoption(parser):
    parser.addoption(
        "--turn",
        type=int,
        help="run only three of the selected tests; the next number gives the next three",
    )


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    turn = config.getoption("--turn", None)
    if turn is not None:
        n_turns = math.ceil(len(items) / 3)
        items[:] = items[turn % n_turns :: n_turns]


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    yield
    vars(sys).pop("tracebacklimit", None)  # which a one-line error has set
    while Job.live:
        job = Job.live.pop()
        job.kill()
        job.wait()


@pytest.fixture(autouse=True)
def empty_working_folder(monkeypatch, tmp_path_factory):
    """The checkout may hold a run in ./out, which is also the default --out-dir of every test."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def monkeypatch(monkeypatch):
    """What is known of model.py is cached, as the file does not change during a run."""
    modules = support.outline, support.probe, support.model_checks
    caches = [x for module in modules for x in vars(module).values() if hasattr(x, "cache_clear")]
    [cache.cache_clear() for cache in caches]
    yield monkeypatch
    [cache.cache_clear() for cache in caches]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def bpe(tmp_path):
    return new_tokenizer(tmp_path / "bpe", 280)
