"""Devices, memory, Slurm and make, with stand-ins for what a test machine lacks."""

import contextlib
import functools
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import support
import support.memory
from harness import (
    AS_ON_A_GPU,
    ENV,
    PATIENCE,
    ROOT,
    TINY,
    free_port,
    mesh_of,
    on_meta,
    plan,
    quick,
    run,
    saved,
    start,
    status,
    steps_logged,
    wait_until,
)
from support import communicators
from tools.plan._gpus import GPUS

find_gpu = functools.partial(support.speed.find_gpu, table={gpu.name: gpu for gpu in GPUS})

# --- Devices -------------------------------------------------------------------------------------


@pytest.fixture
def gpus(monkeypatch):
    def install(*gigabytes, ranks=1, error=None):
        def try_gpu(*size, device=None, ones=torch.ones, **how):
            if error and device:
                raise RuntimeError(error)
            return ones(*size, **how)

        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        monkeypatch.setattr(torch, "ones", try_gpu)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gigabytes))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(support.memory, "memory_limits", list)

    return install


@quick
@pytest.mark.parametrize(
    ("count", "ranks", "error", "device", "why"),
    [
        (2, 2, None, "cuda", None),
        (0, 1, None, "cpu", "finds 0"),
        (1, 2, None, "cpu", "finds 1"),
        (1, 1, "The NVIDIA driver is too old.\nPlease update it.", "cpu", "driver is too old"),
    ],
)
def test_auto_takes_the_gpus_only_if_they_serve(gpus, count, ranks, error, device, why):
    gpus(*[80] * count, ranks=ranks, error=error)
    assert plan(TINY, "--device auto", world=ranks).cfg.device == device
    if device == "cpu":
        with pytest.raises(support.errors.UsageError, match=f"{why}.*--device cpu$"):
            plan(TINY, "--device cuda", world=ranks)


def test_a_gpu_that_cannot_be_used_is_named_unless_the_cpu_was_asked_for(out):
    patch = "torch.cuda.device_count = lambda: 1"
    for device, is_named in ("auto", True), ("cpu", False):
        job = start(2, out, f"--device {device} --steps 0", patch=patch).succeeds()
        assert ("GPU" in job.output) == is_named


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize(("flags", "kept"), [("", True), ("--shard-weights", False)])
def test_a_freed_layer_leaves_resident_memory_only_under_zero_3(out, flags, kept):
    patch = f"""
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def loop(*_):
            layers = [torch.ones(6 * 10**6) for _ in range(4)]  # 96 MB in all
            before = resident()
            del layers
            assert (before - resident() < 48e6) is {kept}
            return True

        train.loop = loop
    """
    start(2, out, flags, patch=patch).succeeds()


def test_a_gpu_run_uses_neither_cudnns_attention_nor_tf32():
    patch = """
        torch.cuda.set_device = lambda _: None
        support.hardware.start_mesh(support.config.Config(device="cuda", virtual_stages=1))
        os._exit(torch.backends.cuda.cudnn_sdp_enabled() or torch.backends.cuda.matmul.allow_tf32)
    """
    start(0, "unused", patch=patch).succeeds()


@quick
@pytest.mark.parametrize("flag", ["--bitwise", "--shard-weights", "--dtype float64"])
def test_what_apples_gpu_cannot_do_is_refused(monkeypatch, flag):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert plan(TINY, "--device mps --dtype float32").cfg.device == "mps"
    with pytest.raises(support.errors.UsageError, match="--device cpu"):
        plan(TINY, "--device mps --dtype float32", flag)


@quick
@pytest.mark.parametrize("world", [24, 40, 48, 56])
def test_every_ranks_row_of_a_bucket_is_aligned_for_nccl(world):
    trainer = on_meta(plan(TINY, "--dtype bfloat16 --n-layer 1", world=world), 0, world)
    rows = [x for bucket in trainer.data_parallel.buckets for x in (bucket.weights, bucket.grads)]
    assert {x[0].nbytes % 16 for x in rows} == {0}


def test_deterministic_sums_over_three_tp_ranks_never_use_nccls_reduce_scatter(out):
    patch = f"""
        {AS_ON_A_GPU}
        torch.are_deterministic_algorithms_enabled = lambda: True
        def check(group, *args, start=parallel.Group.start_reduce_scatter):
            with collectives.recording() as record:
                work = start(group, *args)
            assert group.name != "tp" or record[0][0].kind == "all_to_all"
            return work
        from tools._common import collectives
        parallel.Group.start_reduce_scatter = check
    """
    run(4, out, "--tp 4 --n-layer 1 --steps 1", patch=patch)


def test_opening_the_communicators_covers_every_collective_of_a_step(out):
    """gloo stands in for NCCL, and the replay for its rules."""
    patch = """
        from tools._common import collectives

        def groups(record):
            votes = dist.group.WORLD.group_name  # they use gloo on every device
            ops = [op for call in record for op in call if op.kind not in ("send", "recv")]
            return {op.group for op in ops} - {votes}

        def loop(trainer, *_):
            with collectives.recording() as calls:
                support.communicators.open_communicators(trainer.mesh, trainer.cfg, large=600)
            with collectives.recording() as step:
                trainer.step()
            assert groups(step) == groups(calls)
            assert collectives.replay(trainer.ranks.together(lambda: calls)) is None
            return True

        train.loop = loop
    """
    start(4, out, "--pp 2 --ep 2 --n-expert 2 --tie-embeddings", patch=patch).succeeds()


@quick
@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(name, tflops):
    assert getattr(find_gpu(name), "tflops", None) == tflops


@quick
def test_gpus_that_share_a_word_have_rows_of_their_own():
    assert find_gpu("NVIDIA A100 80GB PCIe").link < find_gpu("NVIDIA A100-SXM4-80GB").link
    assert find_gpu("NVIDIA A100-PCIE-40GB").gigabytes < find_gpu("NVIDIA A100 80GB PCIe").gigabytes
    assert find_gpu("NVIDIA GH200 480GB").gigabytes < find_gpu("NVIDIA H200").gigabytes
    assert find_gpu("NVIDIA RTX A6000") and find_gpu("GB200").linked == 72


@quick
@pytest.mark.parametrize(
    ("world", "layout", "count"),
    [(8, {}, 1), (8, {"tp": 8}, 1), (8, {"tp": 2, "pp": 2, "ep": 2}, 3)],
)
def test_axes_with_the_same_ranks_share_a_communicator(world, layout, count):
    cfg = support.config.Config(n_expert=4 if "ep" in layout else 0)
    assert len(communicators.groups_of_a_step(mesh_of(0, world, **layout), cfg)) == count


@quick
def test_an_older_gpu_trains_in_float32(gpus, monkeypatch):
    gpus(15.7)
    assert plan(TINY, "--device auto --dtype auto").cfg.dtype == "bfloat16"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert plan(TINY, "--device auto --dtype auto").cfg.dtype == "float32"


def test_compiling_without_a_compiler_gets_one_line_with_advice_that_works(out):
    patch = f"os.environ |= dict(CXX='no-such-compiler', TORCHINDUCTOR_CACHE_DIR='{out}-cache')"
    assert "--no-compile" in start(0, out, "--compile", patch=patch).fails().output.splitlines()[-1]
    run(0, out, "--compile --no-compile", patch=patch)


def test_a_compiler_outlives_the_signal_that_stops_its_rank(out):
    patch = """
        import subprocess
        support.compiling.compile_layers = lambda *_: None
        def signal_both(_):
            code = "import os; os.kill(os.getpid(), 15); os.kill(os.getppid(), 15)"
            subprocess.run([sys.executable, "-S", "-c", code], check=True)
            wait_for_a_stop()
        before(train.Trainer, "step", signal_both, call=3)
    """
    assert start(0, out, "--compile", patch=patch).wait().code == -signal.SIGTERM
    assert status(out) == ("stopped", 3) and saved(out) == [3]


# --- Memory --------------------------------------------------------------------------------------

CAPPED = "import resource; resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, -1))"
CAPPED += "\nsupport.memory.memory_limits = lambda: [6e9]"
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")


@linux
@pytest.mark.parametrize(
    ("flags", "helps"),
    [
        ("--n-embd 1000000", "--n-embd"),
        ("--n-layer 48 --n-embd 4096 --n-head 32", "--n-layer"),
        ("--global-batch-size 1000000000", "--global-batch-size"),
        ("--global-batch-size 2000000 --micro-batch-size 2000000", "--micro-batch-size"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_it_takes_memory(out, flags, helps):
    job = start(0, out, flags, patch=CAPPED).fails()
    (line,) = job.output.splitlines()
    assert re.search(rf"needs [\d,.]+ GB or more.* 6\.0: .*{helps}", line)
    assert (job.code, out.exists()) == (2, False)


@linux
@pytest.mark.parametrize("allocate", ["torch.empty(10**10)", "bytearray(10**10)"])
def test_running_out_of_memory_later_is_one_line_from_the_rank_that_did(out, allocate):
    patch = f"{CAPPED}\nif RANK: before(train.Trainer, 'step', lambda *_: {allocate}, call=2)"
    job = start(2, out, patch=patch).fails()
    assert len(job.error.splitlines()) == 1 and status(out) == ("failed", 1)
    assert re.search("^error: rank 1 ran out of memory.*--micro-batch-size", job.output, re.M)


def test_a_full_gpu_gets_the_advice_that_was_worked_out_before_the_step(out):
    patch = """
        support.launch.too_small = lambda *_: support.errors.RankError("<advice>")
        before(train.Trainer, "step", fail(torch.OutOfMemoryError()), call=2)
    """
    assert "<advice>" in start(0, out, patch=patch).fails().error and status(out) == ("failed", 1)


@quick
@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemTotal: 600000 kB\nSwapTotal: 376563 kB"},
        {"sys/fs/cgroup/job/memory.max": "1000000000", "sys/fs/cgroup/job/task/memory.max": "max"},
        {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000000000"},
    ],
)
def test_the_ranks_of_a_machine_share_its_memory(tmp_path, monkeypatch, files):
    usual = {"proc/meminfo": "MemTotal: 99000000 kB\nSwapTotal: 0 kB"}
    usual["proc/self/cgroup"] = "4:memory:/job\n3:cpu:/\n0::/job/task"
    for name, text in (usual | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        support.memory, "memory_limits", functools.partial(support.memory.memory_limits, tmp_path)
    )
    model = "--n-embd 1024 --ffn-hidden 1024 --dtype float32"  # 30 M parameters
    plan(TINY, model, world=4)  # on four machines
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(support.errors.UsageError, match=r"needs 1\.6 GB.* 1\.0: "):
        plan(TINY, model, world=4)
    plan(TINY, model, "--shard-weights", world=4)


@quick
@pytest.mark.parametrize(
    "flags",
    [
        "--dtype bfloat16 --optimizer muon",
        "--tp 2 --pp 2 --tie-embeddings",
        "--pp 2 --tie-embeddings --optimizer-instances 2 --shard-weights",
        "--cp 2 --ep 2 --etp 2 --n-expert 4 --moe-every 2 --optimizer-instances 4",
        "--pp 2 --n-layer 5 --schedule interleaved --n-expert 4 --ep 4 --shard-weights",
    ],
)
def test_start_up_never_asks_for_more_than_the_ranks_hold(monkeypatch, flags):
    the_plan, held = plan(TINY, "--n-embd 64", flags, world=8), 0
    for rank in range(8):
        trainer = on_meta(the_plan, rank, 8)
        tensors = [x for moments in trainer.optimizer.state.values() for x in moments.values()]
        for bucket in trainer.data_parallel.buckets:
            tensors += bucket.weights, bucket.my_weights, bucket.grads
        held += sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors})
        held += sum(box.data.nbytes for box in trainer.boxes(once=True))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(support.memory, "memory_limits", lambda: [held])
    plan(TINY, "--n-embd 64 --steps 0", flags, world=8)
    monkeypatch.setattr(support.memory, "memory_limits", lambda: [held / 4])
    with pytest.raises(support.errors.UsageError, match="GB or more"):
        plan(TINY, "--n-embd 64 --steps 0", flags, world=8)


# --- Slurm and make ------------------------------------------------------------------------------


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


@contextlib.contextmanager
def sbatch(folder, torchrun, flags="", **env):
    """One node. As in Slurm, a signal to the job reaches every process of its task."""
    stand_in(folder, "srun", f'echo $$ > {folder}/task; exec "$@"')
    everyone = 'tree() { echo "$1"; for child in $(pgrep -P "$1"); do tree "$child"; done; }'
    kill = f'kill -s "${{1#*=}}" $(tree "$(cat {folder}/task)") 2>/dev/null'
    stand_in(folder, "scancel", f"{everyone}\n{kill}")
    stand_in(folder, "scontrol", f'echo "$@" >> {folder}/scontrol.log')
    stand_in(folder, "torchrun", torchrun)
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "HEAD_NODE": "127.0.0.1"}
    env |= {"PATH": f"{folder}:{os.environ['PATH']}", "PORT": str(free_port())}
    command = ["bash", "configs/slurm.sh", folder / "out", *flags.split()]
    job = subprocess.Popen(command, cwd=ROOT, env=ENV | env, start_new_session=True)
    try:
        yield job
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # ranks stop when their launcher is gone
        job.wait()


def test_slurms_warning_reaches_the_ranks_and_not_torchruns_timer(tmp_path, out):
    launcher = f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"'
    no_patience = {"RANKS_PER_NODE": "2", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    with sbatch(tmp_path, launcher, f"{TINY} --steps 100000", **no_patience) as job:
        wait_until(lambda: steps_logged(out) or job.poll() is not None)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(PATIENCE) == 0
    assert status(out) == ("stopped", *saved(out))
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"


@pytest.mark.parametrize(
    ("sent", "state", "ends_with", "requeued"),
    [
        (signal.SIGUSR1, "running", None, True),  # the save is too slow
        (signal.SIGUSR1, None, None, True),  # the run has not even begun
        (signal.SIGUSR1, "finished", 0, False),
        (signal.SIGUSR1, "failed", 1, False),
        (None, "stopped", 0, False),  # by --stop-after
        (None, None, 2, False),  # by a refusal
    ],
)
def test_a_warned_job_is_requeued_unless_it_is_over(
    tmp_path, out, sent, state, ends_with, requeued
):
    out.mkdir()
    if state:
        (out / "status.json").write_text(json.dumps({"state": state}))
    rank = f"sleep {PATIENCE if sent else 0} & touch {tmp_path}/up; wait"
    end = f"exec sleep {PATIENCE}" if ends_with is None else f"exit {ends_with}"
    with sbatch(tmp_path, f"{rank}; {end}", SAVE_SECONDS="0") as job:
        wait_until((tmp_path / "up").exists)
        if sent:
            job.send_signal(sent)
        assert job.wait(PATIENCE) == (ends_with or 0)
    assert (tmp_path / "scontrol.log").exists() == requeued


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_pre_emption_with_a_grace_time_is_requeued_and_a_cancellation_is_not(
    tmp_path, is_cancelled
):
    with sbatch(tmp_path, f"touch {tmp_path}/up; exec sleep {PATIENCE}") as job:
        wait_until((tmp_path / "up").exists)
        if is_cancelled:
            job.send_signal(signal.SIGTERM)
        os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)
        job.wait(PATIENCE)
    assert (tmp_path / "scontrol.log").exists() != is_cancelled


@quick
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_train_checks_python_and_starts_no_launcher(tmp_path):
    def make(version):
        check = f'{sys.executable} -c "import sys; sys.version_info = {version}; $2"'
        venv = f"mkdir -p .venv/bin; cp {tmp_path}/pip {tmp_path}/python .venv/bin"
        stand_in(tmp_path, "python3", f'if [ "$1" = -c ]; then {check}; else {venv}; fi')
        command = ["make", "-sf", ROOT / "Makefile", "train", f"PYTHON={tmp_path}/python3"]
        env = {"PATH": os.environ["PATH"]}  # without the variables of a make that runs the tests
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    (tmp_path / "pyproject.toml").touch()
    for name in "pip", "python":
        stand_in(tmp_path, name, f'echo {name} "$@" >> calls')
    old = make((3, 10))
    assert old.returncode and "3.11" in old.stderr and not Path(tmp_path, ".venv").exists()
    assert make((3, 11)).returncode == 0
    install, training, _ = (tmp_path / "calls").read_text().splitlines()
    assert "--quiet" not in install and training.startswith("python train.py")
