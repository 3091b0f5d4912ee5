"""nanoshard's promise, tested from outside: any layout gives the same run as one process, and no
interruption loses or changes it.

    pytest test_e2e.py    on the CPU
    make test-gpu         on your GPUs; where a test has more ranks than those, they share one

Every test launches the real `torchrun train.py` on loopback, and then reads the run's folder. Two
of them tamper with something first: one edits a checkpoint's counters, and one plants a bug in a
copy of model.py. When a launch fails, the test shows the traceback of the rank that failed first.
The helpers are at the bottom. The wider and faster tests are in tests/.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import checkpoint

ROOT = Path(__file__).parent
DEVICE = os.environ.get("NANOSHARD_TEST_DEVICE", "cpu")

# Dropout is on, clipping is active, and neither the vocabulary nor the validation set divides.
TINY = (
    "--vocab-size 259 --n-layer 4 --n-head 4 --n-embd 16 --ffn-hidden 32 --seq-len 8 "
    "--global-batch-size 8 --steps 6 --warmup-steps 2 --lr 0.01 --dropout 0.1 --grad-clip 0.1 "
    "--eval-every 2 --eval-tokens 88 --dtype float64"
)
DENSE = "--n-kv-head 2 --tie-embeddings"
EXPERTS = "--n-expert 4"
MANY_AXES = "--tp 2 --pp 2 --ep 2 --etp 2"  # on 8 ranks, which leaves dp 2
ENDLESS = "--steps 1000000 --pp 2"  # still running whenever a signal comes
BITWISE = f"--steps 1000000 --eval-every 0 {EXPERTS} --bitwise --dtype auto"

ROUNDING = 1e-9  # another layout adds the same float64 numbers in another order
EXACT = 0.0 if DEVICE == "cpu" else ROUNDING  # a GPU's order changes from run to run


# --- Any layout gives the same run ---------------------------------------------------------------


@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        pytest.param(2, DENSE, "", id="dp"),
        pytest.param(2, DENSE, "--shard-weights --micro-batch-size 2", id="sharded-weights"),
        pytest.param(2, DENSE, "--tp 2", id="tp"),
        pytest.param(2, DENSE, "--cp 2", id="cp"),
        pytest.param(2, DENSE, "--pp 2", id="pp"),
        pytest.param(2, DENSE, "--pp 2 --schedule zero-bubble --recompute", id="pp-zero-bubble"),
        pytest.param(2, EXPERTS, "--ep 2", id="ep"),
        pytest.param(8, EXPERTS, MANY_AXES, id="dp-tp-pp-ep"),
    ],
)
def test_a_layout_gives_the_same_run_as_one_process(runs, ranks, model, layout):
    split = runs.undisturbed(ranks, model, layout)
    alone = runs.undisturbed(1, model)

    assert_same_run(split, alone, ROUNDING)
    assert len(list(checkpoint.latest(split).glob("rank_*.bin"))) == ranks


def test_one_process_learns(runs):
    lines = metrics(runs.undisturbed(1, DENSE))

    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[5]["val_loss"] < lines[3]["val_loss"] < lines[1]["val_loss"] < lines[0]["loss"]


# --- A run that stops goes on as if it had not ---------------------------------------------------


@pytest.mark.parametrize(
    ("model", "layout"),
    [pytest.param(DENSE, "--pp 2", id="pipeline"), pytest.param(EXPERTS, "--ep 2", id="experts")],
)
def test_a_stopped_run_resumes_exactly(runs, out, model, layout):
    runs.torchrun(2, out, model, layout, "--stop-after 3").succeeds()
    assert (status(out)["state"], saved_steps(out)) == ("stopped", [3])

    runs.torchrun(2, out, model, layout).succeeds()
    assert_same_run(out, runs.undisturbed(2, model, layout), EXACT)
    assert_tensorboard_shows_each_step_once(out, launches=2)


def test_a_run_resumes_in_other_layouts(runs, out):
    runs.torchrun(2, out, EXPERTS, "--tp 2 --ep 2 --stop-after 2").succeeds()
    runs.torchrun(2, out, EXPERTS, "--cp 2 --shard-weights --stop-after 4").succeeds()
    runs.torchrun(1, out, EXPERTS).succeeds()

    assert_same_run(out, runs.undisturbed(1, EXPERTS), ROUNDING)


def test_a_sharded_optimizer_resumes_on_two_launchers(runs, out):
    for launcher in runs.two_machines(4, out, EXPERTS, MANY_AXES, "--stop-after 3"):
        launcher.succeeds()
    tensors = checkpoint.read_manifest(checkpoint.latest(out))["tensors"]
    moments = [tensor for name, tensor in tensors.items() if name.startswith("exp_avg")]
    writers = {file for tensor in moments for file, *_ in tensor["boxes"]}
    assert len(writers) == 8  # every rank has its own share of AdamW's state

    for launcher in runs.two_machines(4, out, EXPERTS, MANY_AXES):
        launcher.succeeds()
    assert_same_run(out, runs.undisturbed(8, EXPERTS, MANY_AXES), EXACT)
    assert_tensorboard_shows_each_step_once(out, launches=2)


def test_counters_past_32_bits_reach_every_rank_from_rank_0(runs, out, tmp_path):
    step, samples = 2**32 + 2, 2**40 + 8
    flags = f"{DENSE} --steps {step + 2}"
    old = out / "checkpoints" / f"step_{step}"
    shutil.copytree(checkpoint.latest(runs.undisturbed(1, DENSE)), old)
    counters = checkpoint.TrainState(step, samples, 2**33, 2**62)
    write_counters(old / "manifest.json", counters)
    alone = shutil.copytree(out, tmp_path / "alone")

    # Both ranks can read the manifest, so a broadcast shows only if they read different ones. Make
    # it a link into the reader's working folder, and give the second machine a wrong one.
    machines = [shutil.copytree(old, tmp_path / name) for name in ("first", "second")]
    if sys.platform == "linux":
        write_counters(machines[1] / "manifest.json", checkpoint.TrainState(step, samples % 2**32))
        (old / "manifest.json").unlink()
        (old / "manifest.json").symlink_to("/proc/self/cwd/manifest.json")

    for launcher in runs.two_machines(1, out, flags, folders=machines):
        launcher.succeeds()
    runs.torchrun(1, alone, flags).succeeds()

    state = checkpoint.read_state(checkpoint.latest(out))
    assert state == checkpoint.TrainState(step + 2, samples + 2 * 8, 2**33, 2**62 + 11)
    assert_same_run(out, alone, ROUNDING)


def test_an_interrupted_run_ends_on_the_digest_of_one_process(runs, out):
    launcher = runs.torchrun(3, out, BITWISE)  # 3 ranks do not divide the batch
    launcher.wait_until(lambda: steps_logged(out) >= 3)
    launcher.process.send_signal(signal.SIGINT)  # Ctrl-C
    launcher.wait()
    further = f"--stop-after {status(out)['step'] + 3}"
    runs.torchrun(2, out, BITWISE, further, "--pp 2").succeeds()

    alone = runs.undisturbed(1, BITWISE, further)
    assert status(out)["digest"] == status(alone)["digest"]
    assert_same_run(out, alone, tolerance=0.0)


# --- No failure loses or changes a run -----------------------------------------------------------


def test_sigterm_makes_an_emergency_save(runs, out):
    launcher = runs.torchrun(2, out, ENDLESS, "--save-minutes 0")  # no other save is ever due
    launcher.wait_until(lambda: steps_logged(out) >= 3)
    launcher.process.send_signal(signal.SIGTERM)  # as a scheduler does
    launcher.wait()  # torchrun exits 1 after a signal, however well its workers did

    report = status(out)
    assert (report["state"], report.get("reason")) == ("stopped", "SIGTERM"), launcher.report()
    assert saved_steps(out) == [report["step"]] == [steps_logged(out)]

    further = f"--stop-after {report['step'] + 3}"
    runs.torchrun(2, out, ENDLESS, further).succeeds()
    assert_same_run(out, runs.undisturbed(2, ENDLESS, further), EXACT)
    assert_tensorboard_shows_each_step_once(out, launches=2)


def test_an_elastic_job_goes_on_without_a_lost_launcher(runs, out):
    first, second = runs.elastic_machines(out, BITWISE, "--save-minutes 0")
    first.wait_until(lambda: steps_logged(out) >= 3)
    launch = status(out)["launch"]
    second.process.send_signal(signal.SIGTERM)  # its node is pre-empted
    first.wait_until(lambda: status(out)["launch"] != launch and status(out)["state"] == "running")
    (warned_at,) = saved_steps(out)
    assert len(list(checkpoint.latest(out).glob("rank_*.bin"))) == 2

    first.wait_until(lambda: steps_logged(out) > warned_at)
    os.kill(*first.workers(), signal.SIGUSR1)  # the user stops the job, and it stays stopped
    first.succeeds()
    alone = runs.undisturbed(1, BITWISE, f"--stop-after {status(out)['step']}")
    assert status(out)["digest"] == status(alone)["digest"]


def test_a_crash_on_a_later_stage_shows_its_own_traceback(runs, out, tmp_path):
    source = shutil.copytree(ROOT / "support", tmp_path / "source" / "support").parent
    for name in "train.py", "model.py", "parallel.py", "checkpoint.py":
        shutil.copy(ROOT / name, source)
    with open(source / "model.py", "a") as file:
        file.write(BUG)

    launcher = runs.torchrun(2, out, DENSE, "--pp 2", script=[source / "train.py"]).fails()

    # Stage 0 fails too, as it loses its peer. That must not hide the cause.
    assert "in buggy_forward" in launcher.traceback(), launcher.report()
    assert "ZeroDivisionError" in launcher.traceback()
    report = status(out)
    assert (report["state"], report["rank"], report["step"]) == ("failed", 1, 2)


BUG = """
def buggy_forward(head, x, batch, forward=Head.forward):
    1 / head.training  # only the last stage has a head, and this waits for the first evaluation
    return forward(head, x, batch)

Head.forward = buggy_forward
"""


def test_an_impossible_layout_is_refused_in_one_line(runs, out):
    launcher = runs.torchrun(1, out, DENSE, "--tp 2").fails()

    (line,) = launcher.traceback().splitlines()
    assert "--tp 2" in line
    assert not out.exists()


# --- Reading a run's folder ----------------------------------------------------------------------


def status(out):
    return json.loads((out / "status.json").read_text())


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step_")) for path in out.glob("checkpoints/step_*"))


def steps_logged(out):
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def metrics(out):
    """The lines of metrics.jsonl, without what depends on the machine."""
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for line in lines:
        for name in "tokens_per_s", "memory_mb", "mfu":
            line.pop(name, None)
    return lines


def assert_same_run(out, expected, tolerance):
    """Every logged number, counter, weight and moment. The gradient's norm and the moments matter:
    AdamW's update would hide a gradient that is wrong by a constant factor."""
    assert status(out)["state"] == status(expected)["state"]
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        assert line == pytest.approx(wanted, rel=tolerance, abs=0)

    ours, theirs = checkpoint.latest(out), checkpoint.latest(expected)
    assert checkpoint.read_state(ours) == checkpoint.read_state(theirs)
    tensors, wanted_tensors = checkpoint.read_tensors(ours), checkpoint.read_tensors(theirs)
    assert tensors.keys() == wanted_tensors.keys()
    for name, wanted in wanted_tensors.items():
        assert (tensors[name] - wanted).abs().max() <= tolerance * wanted.abs().max(), name


def assert_tensorboard_shows_each_step_once(out, launches):
    """Each launch adds one event file, and TensorBoard's own reader joins them into one curve."""
    assert len(list(out.glob("tensorboard/*tfevents*"))) == launches
    points = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.step for point in points] == [line["step"] for line in metrics(out)]
    losses = [line["loss"] for line in metrics(out)]
    assert [point.value for point in points] == pytest.approx(losses, rel=1e-6)


def write_counters(path, state):
    """Edit a manifest, and its checksum with it: no test can wait for 2^32 steps."""
    manifest = json.loads(path.read_text())
    manifest["state"] = vars(state)
    del manifest["crc32"]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    path.write_text(json.dumps(manifest))


# --- Launching -----------------------------------------------------------------------------------


class Launcher:
    """One torchrun process, and its workers."""

    def __init__(self, arguments, folder, env):
        self.log, self.error_file = folder / "torchrun.log", folder / "error.json"
        loopback = "lo" if sys.platform == "linux" else "lo0"
        env = os.environ | env | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        env |= {"TORCHELASTIC_ERROR_FILE": str(self.error_file), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]  # torchrun
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    def traceback(self):
        """torchrun copies that of the first rank to fail into TORCHELASTIC_ERROR_FILE."""
        if not self.error_file.exists():
            return "(no rank wrote one)"
        error = json.loads(self.error_file.read_text())["message"]
        return error["extraInfo"]["py_callstack"] if "extraInfo" in error else str(error)

    def report(self):
        output = self.log.read_text(errors="replace")
        return f"exit code {self.process.poll()}\n{self.traceback()}\nOutput:\n{output}"

    def has_ended(self):
        return self.process.poll() is not None

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while True:
            hopeless = self.has_ended() or time.monotonic() > deadline
            if condition():
                return
            if hopeless:
                pytest.fail(f"waited in vain; {self.report()}")
            time.sleep(0.01)

    def wait(self):
        self.wait_until(self.has_ended)
        return self.process.returncode

    def succeeds(self):
        if self.wait() != 0:
            pytest.fail(self.report())
        return self

    def fails(self):
        if self.wait() == 0:
            pytest.fail(self.report())
        return self

    def workers(self):
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
        pairs = [map(int, row.split()) for row in table.splitlines()]
        return sorted(pid for pid, parent in pairs if parent == self.process.pid)

    def kill(self):
        """Workers outlive a killed torchrun, so they go first."""
        if not self.has_ended():
            for pid in [*self.workers(), self.process.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


class Runs:
    """Launches train.py with the tiny model. Flags that come later override earlier ones."""

    def __init__(self, folder):
        self.folder, self.launchers, self.finished = folder, [], {}
        self.text = folder / "text.txt"
        self.text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))

    def torchrun(self, ranks, out, *flags, script=(ROOT / "train.py",)):
        (devices,) = visible_devices(ranks, machines=1)
        options = f"--nproc-per-node {ranks} --rdzv-endpoint 127.0.0.1:{free_port()}"
        return self._launch(options, script, out, flags, devices, self._new_folder())

    def two_machines(self, ranks, out, *flags, folders=()):
        """Two launchers with `ranks` each. Whichever has the first folder gets rank 0."""
        port, launchers = free_port(), []
        for node, devices in enumerate(visible_devices(ranks, machines=2)):
            options = f"--nproc-per-node {ranks} --rdzv-endpoint 127.0.0.1:{port}"
            options += f" --nnodes 2 --node-rank {node}"
            folder = folders[node] if folders else self._new_folder()
            script = [ROOT / "train.py"]
            launchers.append(self._launch(options, script, out, flags, devices, folder))
        return launchers

    def elastic_machines(self, out, *flags):
        """Two launchers with a rank each, either of which may go on alone. The first is the host
        of their rendezvous."""
        port, launchers = free_port(), []
        for node, devices in enumerate(visible_devices(1, machines=2)):
            options = "--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d"
            options += f" --rdzv-endpoint 127.0.0.1:{port}"
            options += f" --rdzv-conf is_host={int(node == 0)},last_call_timeout=5"
            script, folder = [ROOT / "train.py"], self._new_folder()
            launchers.append(self._launch(options, script, out, flags, devices, folder))
        return launchers

    def undisturbed(self, ranks, *flags):
        """The folder of a run to compare with. It is made once, and the tests only read it."""
        if (ranks, flags) not in self.finished:
            out = self._new_folder() / "out"
            self.torchrun(ranks, out, *flags).succeeds()
            self.finished[ranks, flags] = out
        return self.finished[ranks, flags]

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _launch(self, options, script, out, flags, devices, folder):
        arguments = [*options.split(), "--local-addr", "127.0.0.1", *script, "--device", DEVICE]
        arguments += ["--data", self.text, "--out-dir", out, *" ".join([TINY, *flags]).split()]
        env = {"CUDA_VISIBLE_DEVICES": devices, "PYTHONPATH": str(ROOT)}
        if devices is None:  # the ranks share the first GPU
            site = self._new_folder()
            (site / "sitecustomize.py").write_text(AS_ITS_OWN_HOST)
            env = {"PYTHONPATH": f"{ROOT}:{site}"}
        if "--max-restarts" in options:  # see docs/clusters.md
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self.launchers.append(Launcher(arguments, folder, env))
        return self.launchers[-1]


def free_port():
    """Below those that the system hands out: any socket could take one of those in the seconds
    before torchrun does."""
    for port in random.SystemRandom().sample(range(10000, 32768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("found no free port on loopback")


def count_gpus():
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


# NCCL lets ranks share a GPU if it takes them for different hosts, which then talk on loopback.
# Python runs this in each rank before train.py.
AS_ITS_OWN_HOST = """
import os
if "RANK" in os.environ:
    os.environ.update(NCCL_HOSTID="rank" + os.environ["RANK"], NCCL_NET="Socket")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
"""


def visible_devices(ranks, machines):
    """CUDA_VISIBLE_DEVICES for each launcher, or None if there is not a GPU for each rank."""
    if DEVICE == "cpu":
        return [""] * machines
    if count_gpus() < ranks * machines:
        if torch.cuda.nccl.version() < (2, 28):
            pytest.skip(f"needs {ranks * machines} GPUs, or NCCL 2.28 to share one")
        return [None] * machines
    everything = ",".join(map(str, range(count_gpus())))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",")
    return [",".join(gpus[node * ranks : (node + 1) * ranks]) for node in range(machines)]


@pytest.fixture(scope="module")
def shared_runs(tmp_path_factory):
    if DEVICE != "cpu" and not count_gpus():  # every test would be skipped, which looks like a pass
        pytest.exit("PyTorch finds no GPU that it can use, so nothing was tested", returncode=1)
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def runs(shared_runs):
    yield shared_runs
    while shared_runs.launchers:
        shared_runs.launchers.pop().kill()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
