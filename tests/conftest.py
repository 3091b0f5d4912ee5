import pytest

from harness import Job, new_tokenizer


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    yield
    while Job.live:
        job = Job.live.pop()
        job.kill()
        job.wait()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def bpe(tmp_path):
    return new_tokenizer(tmp_path / "bpe", 280)
