"""nanoshard's promises, as tests. `pytest --collect-only -q` lists them.

Runs are real processes that execute train.py under torchrun, on loopback. They start in two ways:

    torchrun(...)  a launch of its own, for whatever involves the launcher
    start(...)     a share of one 8-rank launch, whose workers import torch once and then fork for
                   each job. That takes a tenth of the time.

Faults come from `patch`: Python source that runs in each rank before train.py's `main`.
"""

import atexit
import dataclasses
import functools
import itertools
import json
import math
import os
import pickle
import random
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import checkpoint
import model
import parallel
import train

ROOT = Path(__file__).parent
SCRATCH = Path(tempfile.mkdtemp(prefix="nanoshard-tests-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
PATIENCE = 240  # seconds, for anything
quick = pytest.mark.quick

TEXT = "".join(f"{n} squared is {n * n}, which is {('even', 'odd')[n % 2]}.\n" for n in range(150))
(SCRATCH / "text.txt").write_text(TEXT)
# Dropout is on, clipping is active, and neither the vocabulary nor the validation set divides.
TINY = (
    f"--data {SCRATCH / 'text.txt'} --vocab-size 259 --n-layer 4 --n-head 4 --n-embd 16 "
    "--ffn-hidden 32 --seq-len 8 --global-batch-size 8 --steps 6 --warmup-steps 2 --lr 0.01 "
    "--dropout 0.1 --grad-clip 0.1 --eval-every 2 --eval-tokens 88 --dtype float64 --device cpu"
)
DENSE = "--n-kv-head 2 --tie-embeddings"
MOE = "--n-expert 4"
EVERYTHING = f"{MOE} --n-layer 2 --micro-batch-size 4 --tp 4 --pp 2 --ep 2 --etp 2"

# --- The harness ---------------------------------------------------------------------------------

ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

PRELUDE = """
import errno, json, os, signal, sys, threading, time
import torch, torch.distributed as dist
import checkpoint, model, parallel, train
RANK = int(os.environ.get("RANK", 0))

def before(owner, name, action, call=None):
    "Run action(*args) before owner.name: every time, or only on that call."
    original, calls = getattr(owner, name), [0]
    def wrapper(*args, **kwargs):
        calls[0] += 1
        if call in (None, calls[0]):
            action(*args)
        return original(*args, **kwargs)
    setattr(owner, name, wrapper)

def send(number):
    return lambda *_: os.kill(os.getpid(), number)

def fail(error):
    def injected_fault(*_):
        raise error
    return injected_fault
"""

WORKER = """
import gc, os, runpy, signal, socket, sys
from multiprocessing.connection import Connection
import torch.distributed.elastic.multiprocessing.errors, tensorboard.summary.writer.record_writer
gc.freeze()
tests = Connection(socket.create_connection(("127.0.0.1", int(sys.argv[1]))).detach())
inherited = {k: v for k, v in os.environ.items() if k.startswith(("MASTER_", "TORCHELASTIC_"))}
while True:
    try:
        argv, env, log = tests.recv()
    except EOFError:
        sys.exit()
    if (pid := os.fork()) == 0:
        tests.close()
        os.environ.clear()
        os.environ.update((inherited if "RANK" in env else {}) | env)
        for stream in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = argv
            runpy.run_path(argv[0], run_name="__main__")
        sys.exit()
    tests.send(pid)
    tests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def words(*parts):
    return [word for p in parts for word in (p.split() if isinstance(p, str) else map(str, p))]


class Job:
    """Processes that a test started. Whatever is left of them is killed when the test ends."""

    live = []

    def __init__(self, patch, entry):
        self.folder = Path(tempfile.mkdtemp(dir=SCRATCH))
        self.log = self.folder / "log"
        self.log.touch()
        self.script = [str(ROOT / "train.py")] if entry == "train" else ["-m", entry]
        if patch is not None:
            self.script = [str(self.folder / "patched.py")]
            main = f"import {entry}\n{entry}.main()\n"
            Path(self.script[0]).write_text(PRELUDE + textwrap.dedent(patch) + "\n" + main)
        Job.live.append(self)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def error(self):
        """The traceback of the rank that failed first."""
        files = sorted(self.folder.glob("error*.json"), key=lambda file: file.stat().st_mtime_ns)
        if not files:
            return ""
        return json.loads(files[0].read_text())["message"]["extraInfo"]["py_callstack"]

    def wait(self):
        wait_until(self.finished, f"the job to end, after:\n{self.output}")
        return self

    def succeeds(self):
        code = self.wait().code
        assert code == 0, f"exit code {code}. Root cause:\n{self.error}\nOutput:\n{self.output}"
        return self

    def fails(self):
        assert self.wait().code != 0, self.output
        return self

    def kill(self):
        for pid in self.pids():
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue


class Launch(Job):
    def __init__(self, ranks, argv, patch=None, options="", port=None, script=None, env=None):
        super().__init__(patch, "train")
        rendezvous = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port or free_port()}"
        command = words(
            [sys.executable],
            f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1",
            rendezvous,
            options,
            script or self.script,
            argv,
        )
        env = ENV | (env or {}) | {"TORCHELASTIC_ERROR_FILE": str(self.folder / "error.json")}
        with open(self.log, "ab") as log:
            self.launcher = subprocess.Popen(
                command, env=env, cwd=self.folder, stdout=log, stderr=log
            )
        self.seen = set()

    def workers(self):
        """They have sessions of their own and can outlive the launcher, so remember them."""
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
        alive = {int(p): int(q) for p, q, s in map(str.split, table.splitlines()) if s[0] != "Z"}
        if self.launcher.poll() is None:
            self.seen |= {pid for pid, parent in alive.items() if parent == self.launcher.pid}
        self.seen &= alive.keys()
        return sorted(self.seen)

    def pids(self):
        return self.workers() + [self.launcher.pid] * (self.launcher.poll() is None)

    def finished(self):
        self.code = self.launcher.poll()
        return self.code is not None and not self.workers()


@functools.cache
def shared_workers():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        (SCRATCH / "worker.py").write_text(WORKER)
        launch = Launch(8, [server.getsockname()[1]], script=[SCRATCH / "worker.py"])
        Job.live.remove(launch)
        atexit.register(lambda: (launch.kill(), launch.wait()))
        return [Connection(server.accept()[0].detach()) for _ in range(8)]


class Share(Job):
    """With `ranks` 0 there is no launcher to be seen, as in plain `python train.py`."""

    def __init__(self, ranks, argv, patch=None, entry="train"):
        super().__init__(patch, entry)
        self.running, self.codes = {}, {}
        for rank in range(ranks or 1):
            env = ENV | {"TORCHELASTIC_ERROR_FILE": str(self.folder / f"error{rank}.json")}
            if ranks:
                env |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
                env |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
            worker = shared_workers().pop()
            worker.send((self.script + words(argv), env, str(self.log)))
            self.running[rank] = worker, worker.recv()

    def pids(self):
        return [pid for _, pid in self.running.values()]

    def finished(self):
        for rank, (worker, _) in list(self.running.items()):
            if worker.poll():
                self.codes[rank] = worker.recv()
                shared_workers().append(self.running.pop(rank)[0])
        self.code = next(filter(None, self.codes.values()), 0)
        if self.code == -signal.SIGKILL:  # the others would only wait for it
            self.kill()
        return not self.running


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


def torchrun(ranks, out, *flags, **how):
    return Launch(ranks, words(TINY, ["--out-dir", out], *flags), **how)


def start(ranks, out, *flags, patch=None):
    return Share(ranks, words(TINY, ["--out-dir", out], *flags), patch)


def run(ranks, out, *flags, patch=None):
    start(ranks, out, *flags, patch=patch).succeeds()
    return out


@functools.cache
def calm(ranks, *flags):
    """An undisturbed run to compare with."""
    return run(ranks, Path(tempfile.mkdtemp(dir=SCRATCH)), *flags)


def plan(*flags, world=1):
    with train.user_errors():
        return train.prepare(train.parse_flags(words(*flags)), world)


def metrics(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    varying = ("tokens_per_s", "memory_mb")
    lines = [json.loads(line).items() for line in lines]
    return [{k: v for k, v in line if k not in varying and v is not None} for line in lines]


def steps_logged(out):
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def status(out):
    content = json.loads((out / "status.json").read_text())
    return content["state"], content["step"]


def saved(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step_*"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_same_run(out, expected, tolerance=0.0):
    """Every logged number, counter, weight and moment. With no tolerance, bit for bit."""
    assert status(out) == status(expected)
    for line, wanted in zip(metrics(out), metrics(expected), strict=True):
        assert line == pytest.approx(wanted, rel=tolerance, abs=0)
    ours, theirs = checkpoint.latest(out), checkpoint.latest(expected)
    assert checkpoint.read_state(ours) == checkpoint.read_state(theirs)
    ours, theirs = checkpoint.read_tensors(ours), checkpoint.read_tensors(theirs)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].shape == tensor.shape, name
        assert (ours[name] - tensor).abs().max() <= tolerance * tensor.abs().max(), name


def assert_one_history(out, launches):
    """TensorBoard's own readers show what metrics.jsonl does: each step once."""
    folder = out / "tensorboard"
    assert len(list(folder.iterdir())) == len(list(out.rglob("*tfevents*"))) == launches
    plain = event_accumulator.EventAccumulator(str(folder)).Reload()
    servers = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    for tag, key in ("train/loss", "loss"), ("val/loss", "val_loss"):
        lines = [line for line in metrics(out) if key in line]
        assert [point.step for point in servers.Tensors(tag)] == [line["step"] for line in lines]
        assert [point.step for point in plain.Scalars(tag)] == [line["step"] for line in lines]
        values = [point.value for point in plain.Scalars(tag)]
        assert values == pytest.approx([line[key] for line in lines], rel=1e-6)


# --- Any layout gives the same run as one process ------------------------------------------------


@pytest.mark.parametrize(
    ("ranks", "shape", "layout"),
    [
        pytest.param(2, DENSE, "", marks=quick),
        pytest.param(2, DENSE, "--tp 2", marks=quick),
        pytest.param(2, DENSE, "--pp 2", marks=quick),
        pytest.param(2, MOE, "--ep 2", marks=quick),
        (4, DENSE, "--tp 2"),
        (4, DENSE, "--pp 2 --schedule gpipe"),
        (4, DENSE, "--tp 2 --pp 2"),
        (4, MOE, "--ep 2"),
        (2, MOE, "--tp 2 --ep 2"),
        (4, MOE, "--pp 2 --ep 2"),
        (0, MOE, "--micro-batch-size 1"),
        (0, DENSE, "--micro-batch-size 2 --recompute --schedule interleaved"),
        (3, DENSE, "--pp 3"),  # uneven stages
        (4, DENSE, "--pp 4 --micro-batch-size 4"),  # fewer micro-batches than stages
        (4, f"{MOE} --moe-every 3", "--pp 4"),  # stages without experts
        (2, MOE, "--optimizer-instances 2"),
        (4, MOE, "--ep 2 --etp 2"),
        (4, DENSE, "--pp 2 --schedule interleaved"),
        (4, MOE, "--pp 2 --ep 2 --schedule zero-bubble --recompute"),
        (8, f"{MOE} --optimizer muon", "--tp 2 --ep 2 --etp 2"),
    ],
)
def test_a_layout_gives_the_same_run_as_one_process(out, ranks, shape, layout):
    assert all(line["grad_norm"] > 0.1 for line in metrics(calm(0, shape))), "clipping is idle"
    assert_same_run(run(ranks, out, shape, layout), calm(0, shape), 1e-9)


def test_all_four_axes_together_give_the_same_run_under_a_launch_of_their_own(out):
    job = torchrun(8, out, MOE, "--tp 2 --pp 2 --ep 2").succeeds()
    assert_same_run(out, calm(0, MOE), 1e-9)
    lines = job.output.splitlines()
    assert len(lines) == len(set(lines)) < 15, "more than one rank talks, or something warns"
    assert "warn" not in job.output.lower()


def test_ranks_whose_experts_get_no_token_keep_in_step(out, tmp_path):
    patch = """
        def lowest(probs, k):
            chosen = torch.arange(k).expand(len(probs), k).contiguous()
            return probs.gather(1, chosen), chosen
        torch.Tensor.topk = lowest
    """
    alone = run(0, tmp_path / "alone", MOE, patch=patch)
    assert {line["expert_load"] for line in metrics(alone)} == {2.0}  # two of four get everything
    assert_same_run(run(4, out, MOE, "--ep 4", patch=patch), alone, 1e-9)


def test_the_collectives_that_gpus_use_give_the_same_run(out):
    patch = "parallel._has_fast_collectives = lambda x: True"
    assert_same_run(run(4, out, DENSE, "--tp 2", patch=patch), calm(0, DENSE), 1e-9)


def test_bfloat16_stays_within_one_percent_and_keeps_its_state_in_float32(out):
    run(8, out, MOE, "--tp 2 --pp 2 --ep 2 --dtype bfloat16")
    for line, exact in zip(metrics(out), metrics(calm(0, MOE)), strict=True):
        assert line["loss"] == pytest.approx(exact["loss"], rel=0.01)
        assert line["loss"] != pytest.approx(exact["loss"], rel=1e-9)
    tensors = checkpoint.read_tensors(checkpoint.latest(out))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiling_changes_neither_the_run_nor_the_saved_names(out):
    run(2, out, MOE, "--tp 2 --ep 2 --schedule zero-bubble --recompute --compile")
    assert_same_run(out, calm(0, MOE), 1e-9)


def trainer(*flags):
    the_plan = plan(TINY, *flags)
    result = train.Trainer(the_plan, parallel.Mesh())
    result.model.initialize(0, the_plan.cfg.init_std)
    return result


def gradients(*flags):
    one = trainer("--grad-clip 0", *flags)
    one.step()
    return {shard.name: shard.grad for shard in parallel.shards_of(one.model)}


@quick
def test_grouped_expert_products_give_the_gradients_of_the_plain_loop(monkeypatch):
    flags = "--n-expert 16 --global-batch-size 1 --n-layer 1 --dtype bfloat16"  # some get no token
    calls, real = [], torch.nn.functional.grouped_mm
    monkeypatch.setattr(
        "torch.nn.functional.grouped_mm", lambda *a, **k: calls.append(1) or real(*a, **k)
    )
    grouped = gradients(flags)
    assert len(calls) == 9
    monkeypatch.setattr(
        model._MixtureOfExperts,
        "grouped",
        property(lambda _: False, lambda *_: None),
        raising=False,
    )
    plain = gradients(flags)
    assert len(calls) == 9 and any(not grad.any() for grad in plain.values())
    for name, grad in plain.items():
        assert (grouped[name] - grad).abs().max() <= 0.02 * grad.abs().max(), name


@quick
def test_the_handwritten_backward_passes_match_finite_differences():
    one = trainer(MOE, "--moe-every 2 --moe-aux-coef 0.5 --grad-clip 0 --lr 0 --tie-embeddings")

    def objective():
        one.state.consumed_train_samples = 0
        line, _ = one.step()
        return line["loss"] + 0.5 * line["aux_loss"]

    objective()
    generator = torch.Generator().manual_seed(0)
    for shard, grad in [(s, s.grad.clone()) for s in parallel.shards_of(one.model)][::3]:
        nudge = 1e-6 * torch.randn(grad.shape, dtype=grad.dtype, generator=generator)
        shard.param.data += nudge
        higher = objective()
        shard.param.data -= 2 * nudge
        slope = (higher - objective()) / 2
        shard.param.data += nudge
        assert float((grad * nudge).sum()) == pytest.approx(slope, rel=1e-4, abs=1e-14), shard.name


@quick
def test_muon_takes_the_steps_of_pytorchs_muon():
    one = trainer("--optimizer muon --dtype float32")
    shards = [s for s in parallel.shards_of(one.model) if s.role in ("input", "output")]
    initial = [shard.param.detach().clone() for shard in shards]
    twins = [torch.nn.Parameter(weights.clone()) for weights in initial]
    theirs = torch.optim.Muon(twins, 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for _ in range(3):
        for shard, twin in zip(shards, twins, strict=True):
            twin.grad = shard.grad.normal_().clone()
        one.optimizer.step(0.01)
        theirs.step()
    for shard, twin, weights in zip(shards, twins, initial, strict=True):
        assert (shard.param - twin).norm() < 0.05 * (twin - weights).norm()  # theirs is bfloat16


# --- A rank holds only its share -----------------------------------------------------------------


def mesh_of(rank, world, **layout):
    return parallel.build_mesh(rank, world, torch.device("meta"), tuple, **layout)


@quick
@pytest.mark.parametrize("seed", range(12))
def test_the_shares_of_any_layout_cover_the_model_once_and_evenly(seed):
    rng = random.Random(seed)
    tp, pp, dp = rng.choice([1, 2, 4]), rng.randint(1, 3), rng.choice([1, 2, 3, 4])
    ep, etp = rng.choice([(e, t) for e in (1, 2, 4) for t in (1, 2) if dp * tp % (e * t) == 0])
    shape = model.ModelConfig(rng.randint(5, 99), 5, 4, 4, 16, 24, seed % 2 == 0, 4, 2, 2)
    covered, totals = {}, []
    for rank in range(tp * pp * dp):
        mesh = mesh_of(rank, tp * pp * dp, tp=tp, pp=pp, ep=ep, etp=etp)
        shares = parallel.DataParallel(model.Transformer(shape, 8, mesh).layers).shares
        totals.append(sum(len(share.weights) for share in shares))
        for shard, first, weights, _ in shares:
            counts = covered.setdefault(shard.name, np.zeros(math.prod(shard.shape)))
            counts[first : first + len(weights)] += 1
    assert all((counts == 1).all() for counts in covered.values())
    assert sum(totals) == shape.count_parameters()
    for stage in np.reshape(totals, (pp, -1)):  # optimizer state within 10% of an even share
        assert stage.max() <= 1.1 * stage.mean()


@quick
@pytest.mark.parametrize("instances", [1, 2, 4])
def test_optimizer_state_per_rank_is_instances_over_dp_of_the_total(instances):
    the_plan = plan(TINY, world=4)
    for rank in range(4):
        state = train.Trainer(
            the_plan, mesh_of(rank, 4, optimizer_instances=instances)
        ).optimizer.state
        held = sum(tensor.numel() for moments in state.values() for tensor in moments.values())
        assert held == pytest.approx(
            2 * the_plan.shape.count_parameters() * instances / 4, rel=0.01
        )


@quick
def test_recomputing_keeps_far_fewer_activations():
    def peak(flags):
        alive, sizes = {}, []

        class Saved:
            def __init__(self, tensor):
                self.tensor, alive[id(self)] = tensor.detach(), tensor.nbytes
                sizes.append(sum(alive.values()))

            def __del__(self):
                del alive[id(self)]

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            trainer("--n-layer 8", flags).step()
        return max(sizes)

    assert peak("--recompute") < peak("") / 4


# --- Schedules -----------------------------------------------------------------------------------


def idle_over_busy(schedule):
    ticks = parallel.timeline(schedule)
    busy = sum(len(ticks[action]) for action in schedule[0])
    return max(when.stop for when in ticks.values()) / busy - 1


def peak_alive(schedule):
    last = "W" if any(action.kind == "W" for action in schedule[0]) else "B"
    changes = ([(a.kind == "F") - (a.kind == last) for a in actions] for actions in schedule)
    return max(max(itertools.accumulate(stage)) for stage in changes)


@quick
@pytest.mark.parametrize("p", [1, 2, 3, 4, 7, 16])
def test_schedules_idle_no_more_than_their_papers_say(p):
    for m in sorted({1, p, p + 1, 2 * p, 3 * p}):
        plain, zero = (parallel.make_schedule(name, p, m) for name in ("1f1b", "zero-bubble"))
        assert idle_over_busy(plain) == pytest.approx((p - 1) / m)
        assert idle_over_busy(parallel.make_schedule("gpipe", p, m)) == pytest.approx((p - 1) / m)
        assert peak_alive(zero) <= peak_alive(plain) == min(p, m)
        if m >= p:
            assert idle_over_busy(zero) == pytest.approx((p - 1) / (3 * m))
        for v in (2, 3) if m % p == 0 else ():
            interleaved = parallel.make_schedule("interleaved", p, m, v)
            assert idle_over_busy(interleaved) == pytest.approx((p - 1) / (v * m))


@pytest.mark.parametrize("name", [pytest.param("1f1b", marks=quick), *parallel.SCHEDULES[1:]])
def test_every_schedule_is_complete_and_cannot_deadlock_on_blocking_sends(name):
    rng = random.Random(name)
    for p in range(1, 17):
        for m in {1, 2, p, rng.randint(1, p), rng.randint(p, 3 * p), 2 * p + 1}:
            v = rng.randint(2, 3) if name == "interleaved" else 1
            for kinds in ("FBW" if name == "zero-bubble" else "FB"), "F":
                queues = [list(parallel._program(name, p, m, v, s, kinds != "F")) for s in range(p)]
                done = play(queues, p * v)
                assert sorted(done) == sorted(itertools.product(kinds, range(p * v), range(m)))


def play(queues, n_chunks):
    """Run the stages' programs, with transfers that go ahead only when both ends are there."""
    done, delivered, p = {}, set(), len(queues)
    while any(queues):
        left = sum(map(len, queues))
        for stage, queue in enumerate(queues):
            while queue and isinstance(queue[0], parallel.Action):
                kind, chunk, micro = action = queue.pop(0)
                assert chunk % p == stage and action not in done
                assert kind == "F" or ({"B": "F", "W": "B"}[kind], chunk, micro) in done
                source = parallel._waits_for(action, n_chunks)
                assert source is None or (source in done if p == 1 else action in delivered)
                done[action] = True
            if queue and queue[0].source == stage and queues[queue[0].target][:1] == queue[:1]:
                assert parallel._waits_for(queue[0].needed_by, n_chunks) in done
                delivered.add(queues[queue.pop(0).target].pop(0).needed_by)
        assert sum(map(len, queues)) < left, "deadlock"
    return done


@quick
def test_zero_bubble_postpones_each_weight_gradient_and_computes_it_once(monkeypatch):
    events, add, backward = [], parallel._add_product, parallel.Pipeline._backward
    monkeypatch.setattr(parallel, "_add_product", lambda *args: events.append("w") or add(*args))

    def spy(self, *args):
        events.append("(")
        backward(self, *args)
        events.append(")")

    monkeypatch.setattr(parallel.Pipeline, "_backward", spy)
    matrices = "w" * (4 * 7 + 1)
    for schedule, expected in ("1f1b", f"({matrices})"), ("zero-bubble", f"(){matrices}"):
        events.clear()
        trainer("--micro-batch-size 4 --schedule", schedule).step()
        assert "".join(events) == 2 * expected


@quick
def test_gradient_sums_overlap_the_backward_pass_and_gathers_the_next_forward(monkeypatch):
    one, events = trainer("--micro-batch-size 4"), []

    def started(event):
        return lambda *_: events.append(event.upper()) or (lambda: events.append(event))

    monkeypatch.setattr(parallel.Group, "all_gather", started("g"))
    monkeypatch.setattr(parallel.Group, "all_reduce", started("s"))
    for block in one.model.layers[1:-1]:
        block.attention.register_forward_hook(
            lambda _, __, y: (
                events.append("f") or (y.register_hook(lambda _: events.append("b")) and None)
            )
        )
    one.step()
    events.clear()
    one.step()
    # A capital starts a collective, and its small letter waits for it.
    first, last = "g" + "gf" * 4 + "g" + "bbbb", "ffff" + "S" + "bsS" * 4 + "sSs"
    assert "".join(events) == first + last + "Ss" + "G" * 6


# --- Randomness, rates and devices ---------------------------------------------------------------


@quick
@pytest.mark.parametrize("n", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_visits_every_window_once_in_a_new_order(n):
    epochs = train.shuffled(np.arange(3 * n) + 2**33 * n, n, seed=n).reshape(3, n)
    assert (np.sort(epochs) == np.arange(n)).all()
    assert train.shuffled(np.array([2**33 * n + n]), n, seed=n) == epochs[1, 0]
    if n == 1000:
        others = [np.arange(n), epochs[1], train.shuffled(np.arange(n) + 2**33 * n, n, seed=0)]
        assert all(abs(np.corrcoef(epochs[0], other)[0, 1]) < 0.1 for other in others)


@quick
def test_dropout_drops_its_share_independently_at_each_sample_layer_and_site():
    net = trainer("--dropout 0.25 --seq-len 64").model
    batch = net.batch(torch.zeros(64, 65), 1.0, net.dropout_keys(0, np.arange(64)))
    ones = torch.ones(64, 64, 16)
    masks = [block._drop(ones, batch, site) for block in net.layers[1:3] for site in (0, 1)]
    masks = torch.stack([*masks, masks[0].roll(1, 0), masks[0].roll(1, 1), masks[0].roll(1, 2)])
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.flatten(1).mean(1).tolist() == pytest.approx([1] * 7, abs=0.01)
    assert (torch.corrcoef(masks.flatten(1)) - torch.eye(7)).abs().max() < 0.02


@quick
def test_mfu_is_the_share_of_the_cards_own_peak(monkeypatch):
    cfg, shape, data = plan(["--config", ROOT / "configs/gpt_124m.toml"], "--device cpu")
    on_gpu = train.Plan(dataclasses.replace(cfg, device="cuda"), shape, data)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    flops = 512 * 1024 * (6 * 123_587_328 + 12 * 12 * 768 * 1024)
    for card, peak in ("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda name=card: name)
        assert train._measure(on_gpu, parallel.Mesh(), 1.0)["mfu"] == pytest.approx(flops / peak)


@quick
def test_no_tensor_of_a_step_is_left_on_the_cpu_when_the_device_is_another():
    one = train.Trainer(plan(TINY, "--dtype bfloat16 --recompute"), mesh_of(0, 1))
    windows, noise = one.data.train.windows(range(8), 8), one.model.dropout_keys(0, np.arange(8))
    (batch,) = one._my_batches(windows, 8, noise)
    one.pipeline.run([batch], train=True)  # raises where a CPU tensor meets one on the device
    assert batch.loss.is_meta and batch.noise.is_meta


@quick
def test_the_learning_rate_warms_up_and_decays_to_its_minimum():
    def rates(name):
        cfg = plan(TINY, "--lr 1 --min-lr 0.2 --warmup-steps 2 --steps 12 --lr-schedule", name).cfg
        return [train.learning_rate(cfg, step) for step in (1, 2, 7, 12)]

    assert rates("cosine") == pytest.approx([0.5, 1, 0.6, 0.2])
    assert rates("constant") == [0.5, 1, 1, 1]
    assert rates("wsd") == pytest.approx([0.5, 1, 1, 0.2])


# --- No interruption loses or changes a run: resuming --------------------------------------------


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(2, f"{MOE} --pp 2 --dtype float32", marks=quick),
        (0, f"{MOE} --optimizer muon --dtype bfloat16"),
        (8, "--n-layer 2 --tp 2 --optimizer-instances 2"),
        (8, "--n-layer 2 --tp 2 --optimizer-instances 2 --n-expert 8 --ep 2"),
        (8, "--n-layer 2 --tp 4"),
        (8, EVERYTHING),
    ],
)
def test_resuming_in_the_same_layout_is_exact_to_the_bit(out, ranks, flags):
    run(ranks, out, flags, "--stop-after 3")
    assert (status(out), saved(out)) == (("stopped", 3), [3])
    assert "val_loss" not in metrics(out)[-1]
    assert_same_run(run(ranks, out, flags), calm(ranks, flags))
    assert_one_history(out, launches=2)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_can_change_its_layout_at_every_step(out, optimizer):
    flags = f"{MOE} --moe-every 2 --tie-embeddings --optimizer {optimizer}"
    layouts = [
        (8, "--tp 2 --pp 2 --ep 2 --etp 2 --schedule interleaved"),
        (0, "--micro-batch-size 2"),
        (3, "--pp 3 --schedule zero-bubble --recompute"),
        (4, "--ep 4 --optimizer-instances 2"),
        (4, "--tp 4 --etp 4"),
        (2, ""),
    ]
    for step, (ranks, layout) in enumerate(layouts, 1):
        run(ranks, out, flags, layout, f"--stop-after {step}")
    assert_same_run(out, calm(0, flags), 1e-9)


def test_two_launchers_of_four_ranks_stop_and_resume_exactly(out):
    flags = EVERYTHING
    for more in "--stop-after 3", "":
        port = free_port()
        nodes = [torchrun(4, out, flags, more, options="--nnodes 2", port=port) for _ in range(2)]
        for node in nodes:
            node.succeeds()
    assert_same_run(out, calm(8, flags))
    assert_one_history(out, launches=2)


@quick
def test_counters_past_32_bits_survive_a_broadcast_a_save_and_a_resume(out, tmp_path):
    patch = """
        def jump(trainer, *_):
            trainer.state.__init__(2**32 + 1, 2**40, 2**33, 2**62)
        before(train._Run, "_restore", lambda run: jump(run.trainer))
    """
    steps = f"--steps {2**32 + 5} --eval-every 0"
    run(2, out, steps, f"--stop-after {2**32 + 3}", patch=patch)
    run(4, out, steps, "--pp 2")
    state = checkpoint.read_state(checkpoint.latest(out))
    assert state == checkpoint.TrainState(2**32 + 5, 2**40 + 32, 2**33, 2**62 + 11)
    assert {counter.dtype for counter in state.state_dict().values()} == {torch.int64}
    assert_same_run(out, run(0, tmp_path / "alone", steps, patch=patch), 1e-9)


@quick
@pytest.mark.parametrize("value", [-1, 2**63, 1.5, True])
def test_a_counter_out_of_range_is_refused(value):
    with pytest.raises(ValueError, match="consumed_train_samples"):
        checkpoint.TrainState(consumed_train_samples=value)
    state = checkpoint.TrainState()
    state.step = value
    with pytest.raises(ValueError, match="step"):
        state.state_dict()


@quick
def test_a_finished_run_is_left_untouched_and_more_steps_extend_it(out, tmp_path):
    flat = "--lr-schedule constant"
    before = contents(run(0, out, flat, "--steps 4"))
    assert contents(run(2, out, flat, "--steps 4")) == before
    moved = shutil.copy(SCRATCH / "text.txt", tmp_path / "elsewhere.txt")
    assert_same_run(run(0, out, flat, ["--data", moved]), calm(0, flat))


@quick
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--n-layer 2", "--n-layer 4"),
        ("--seq-len 16", "--seq-len 8"),
        ("--seed 1", "--seed 0"),
        ("--optimizer muon", "--optimizer adamw"),
        ("--data CHANGED", "train data"),
    ],
)
def test_another_model_or_other_data_is_refused_and_nothing_is_touched(out, change, named):
    shutil.copytree(calm(0, MOE), out)
    (changed := out.with_name("changed.txt")).write_text(TEXT.replace("10 squared", "01 squared"))
    before = contents(out)
    job = start(0, out, MOE, change.replace("CHANGED", str(changed)), "--steps 9").fails()
    assert all(text in job.error for text in (named, "--out-dir", "--init-from"))
    assert contents(out) == before


@quick
def test_init_from_takes_the_shape_and_weights_and_starts_at_step_0(out, tmp_path):
    source = shutil.copytree(calm(0, MOE), tmp_path / "source")
    flags = ["--init-from", source, "--tp", 2]  # and no --n-expert
    run(2, out, flags, "--stop-after 1")
    assert metrics(out)[0] == pytest.approx(
        {"step": 0, "val_loss": metrics(source)[-1]["val_loss"]}
    )
    with pytest.raises(train.UsageError, match="--n-layer 4, not 3"):
        plan(TINY, flags, "--n-layer 3", world=2)
    shutil.rmtree(source)  # the same command still resumes
    assert [line["step"] for line in metrics(run(2, out, flags))] == list(range(7))


@quick
def test_a_format_1_checkpoint_still_loads_and_resumes(out):
    fixture = ROOT / "tools" / "fixtures" / "format_1"
    shutil.copytree(fixture / "checkpoints", out / "checkpoints")
    expected = json.loads((fixture / "expected.json").read_text())
    path = checkpoint.latest(out)
    assert vars(checkpoint.read_state(path)) == expected["state"]
    tensors = checkpoint.read_tensors(path)
    sums = {name: float(tensor.double().abs().sum()) for name, tensor in tensors.items()}
    assert sums == pytest.approx(expected["sums"], rel=1e-12)
    run(0, out, expected["flags"])
    assert [line["loss"] for line in metrics(out)] == pytest.approx(expected["losses"], rel=1e-5)


@quick
def test_a_newer_format_is_refused_by_name(out):
    manifest = checkpoint.latest(shutil.copytree(calm(0, MOE), out)) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert "format 2" in start(0, out, MOE).fails().error
    assert saved(out) == [6]


@quick
def test_loading_notices_a_tensor_that_is_absent_or_only_partly_there():
    path = checkpoint.latest(calm(2, MOE))
    manifest, name = checkpoint.read_manifest(path), "exp_avg.embedding"
    manifest["tensors"][name]["boxes"].pop()
    for wanted in name, "exp_avg.nothing":
        with pytest.raises(checkpoint.CheckpointError, match=wanted):
            checkpoint.load(
                path, manifest, [checkpoint.Box(wanted, (259, 16), 0, torch.empty(259 * 16))]
            )


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped byte": lambda path: flip_a_bit(path / "rank_00001.bin", 999),
    "truncated shard": lambda path: os.truncate(path / "rank_00000.bin", 100),
    "missing shard": lambda path: (path / "rank_00001.bin").unlink(),
    "broken manifest": lambda path: os.truncate(path / "manifest.json", 100),
    "missing manifest": lambda path: (path / "manifest.json").unlink(),
    "changed counter": lambda path: flip_a_bit(
        path / "manifest.json", (path / "manifest.json").read_text().index('"step": ') + 8
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(out, damage):
    shutil.copytree(calm(2, MOE, "--save-every 2"), out)
    DAMAGE[damage](checkpoint.latest(out))
    job = start(2, out, MOE, "--save-every 2").succeeds()
    assert "step_00000006" in job.output.split("\n")[0]  # loudly, and first
    assert_same_run(out, calm(2, MOE))
    assert len(list((out / "checkpoints").glob("damaged_step_00000006*"))) == 1
    assert_one_history(out, launches=2)


@quick
def test_with_no_good_checkpoint_a_run_never_starts_again_from_step_0(out):
    DAMAGE["flipped byte"](checkpoint.latest(shutil.copytree(calm(2, MOE), out)))
    before = contents(out)
    for _ in range(2):
        assert "damaged" in start(2, out, MOE).fails().error
    assert contents(out) == before


@quick
def test_a_second_job_is_refused_and_a_dead_jobs_lock_does_not_block(out):
    first = start(0, out, MOE, patch='before(train.Trainer, "step", send(signal.SIGSTOP), call=3)')
    wait_until(lambda: steps_logged(out) == 2)
    assert "another job" in start(2, out, MOE).fails().error
    assert status(out)[0] == "running"
    first.kill()
    first.wait()
    assert_same_run(run(0, out, MOE), calm(0, MOE))
    assert_one_history(out, launches=2)


# --- Saving --------------------------------------------------------------------------------------

# Calls `hook(number, what)` before each step of the writer thread that changes the disk.
WATCH_WRITER = """
import itertools, shutil
numbers = itertools.count(1)
def watch(owner, name):
    def call(target, *_):
        if threading.current_thread() is not threading.main_thread():
            hook(next(numbers), name)
    before(owner, name, call)
for owner, name in (checkpoint, "_write_file"), (os, "fsync"), (os, "rename"), (shutil, "rmtree"):
    watch(owner, name)
"""
COMMIT = [
    *["_write_file", "fsync"],  # the shard
    *["fsync", "fsync"],  # metrics.jsonl and the event file
    *["_write_file", "fsync"],  # the manifest
    *["fsync", "rename", "fsync", "fsync"],  # the folder, and the two above it
]
PRUNE = ["rename", "rmtree"]


@quick
def test_a_save_reaches_the_disk_before_its_rename_and_only_then_are_old_ones_deleted(out):
    trace = out.with_name("trace")
    patch = f"hook = lambda _, name: print(name, file=open({str(trace)!r}, 'a'))" + WATCH_WRITER
    run(0, out, "--save-every 3 --keep-last 1", patch=patch)
    assert trace.read_text().split() == COMMIT + COMMIT + PRUNE
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000006"]


@pytest.mark.parametrize(
    ("rank", "call"),
    [(0, len(COMMIT) + n + 1) for n in range(len(COMMIT + PRUNE))] + [(1, 3), (1, 4)],
)
def test_a_kill_at_any_stage_of_a_save_loses_nothing_that_was_saved(out, rank, call):
    flags = f"{MOE} --save-every 2 --keep-last 1"
    hook = f"hook = lambda n, _: (RANK, n) == {rank, call} and send(signal.SIGKILL)()"
    start(2, out, flags, patch=hook + WATCH_WRITER).fails()
    renamed = rank == 0 and call > len(COMMIT) + COMMIT.index("rename") + 1
    assert saved(out)[-1] == (4 if renamed else 2)
    for step in saved(out):
        checkpoint.verify(out / "checkpoints" / f"step_{step:08d}")
    assert_same_run(run(2, out, flags), calm(2, MOE))
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000006"]
    assert_one_history(out, launches=2)


@quick
def test_training_goes_on_while_a_snapshot_is_written(out):
    patch = """
        later = threading.Event()
        before(checkpoint, "_write_shard", lambda *_: later.wait())
        before(train.Trainer, "step", lambda *_: later.set(), call=6)
    """
    run(2, out, MOE, "--save-every 3", patch=patch)
    shutil.rmtree(checkpoint.latest(out))  # what is left must be the state of step 3
    assert_same_run(run(2, out, MOE), calm(2, MOE))


@quick
def test_saves_come_by_the_clock_too_and_keep_last_counts_them(out):
    patch = 'before(train.Trainer, "step", lambda *_: setattr(time, "monotonic", lambda: 1e12), 4)'
    assert saved(run(2, out, "--save-minutes 60", patch=f"if RANK == 1: {patch}")) == [4, 6]
    assert saved(run(0, out, "--steps 11 --save-every 1 --keep-last 2")) == [10, 11]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_costs_a_periodic_save_but_fails_the_run_only_at_the_last(out, rank):
    patch = f"""
        def full(path, *_):
            if RANK == {rank} and any(f"step_{{n:08d}}" in str(path) for n in (2, 6)):
                path.write_bytes(b"half")
                raise OSError(errno.ENOSPC, "No space left on device")
        before(checkpoint, "_write_file", full)
    """
    job = start(2, out, MOE, "--save-every 2", patch=patch).fails()
    assert "No space left" in job.error and job.output.count("No space left") > 1  # a warning too
    assert status(out) == ("failed", 6)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000004"]
    assert_same_run(run(2, out, MOE), calm(2, MOE))


@quick
def test_logs_that_a_full_disk_refused_are_written_when_there_is_room(out):
    patch = """
        real = os.pwrite
        def half(file, content, at):
            os.pwrite = fail(OSError(errno.ENOSPC, "No space left on device"))
            return real(file, content[:9], at)
        before(train.Trainer, "step", lambda *_: setattr(os, "pwrite", half), call=2)
        before(train.Trainer, "step", lambda *_: setattr(os, "pwrite", real), call=5)
    """
    assert_same_run(run(0, out, MOE, patch=patch), calm(0, MOE))
    assert_one_history(out, launches=1)


@quick
def test_a_bug_in_the_writer_is_not_swallowed(out):
    patch = 'before(checkpoint, "_write_shard", fail(ZeroDivisionError()), call=1)'
    assert "ZeroDivisionError" in start(0, out, "--save-every 1", patch=patch).fails().error
    assert status(out)[0] == "failed"


# --- Stopping ------------------------------------------------------------------------------------


def assert_stopped_and_resumable(ranks, out, flags, step=None):
    state, stopped_at = status(out)
    assert (state, saved(out)[-1], steps_logged(out)) == ("stopped", stopped_at, stopped_at)
    assert step in (None, stopped_at)
    assert_same_run(run(ranks, out, flags), calm(ranks, flags))
    assert_one_history(out, launches=2)


@pytest.mark.parametrize("name", [pytest.param("TERM", marks=quick), "INT", "HUP", "USR1"])
def test_signals_to_one_rank_make_all_finish_the_step_and_save(out, name):
    patch = f"""
        def again_and_again(*_):
            before(parallel.Pipeline, "_wait_for_send", send(signal.SIG{name}))
            before(checkpoint, "_write_shard", send(signal.SIG{name}))
        if RANK == 1:
            before(train.Trainer, "step", again_and_again, call=3)
    """
    run(2, out, MOE, "--pp 2", patch=patch)
    assert_stopped_and_resumable(2, out, f"{MOE} --pp 2", step=3)


@pytest.mark.parametrize(
    ("moment", "step"),
    [
        ('train, "prepare", stop', 0),
        ('train.Trainer, "evaluate", stop, 1', 2),
        ('train.Trainer, "evaluate", stop, 3', 6),  # the last: it is caught up without a step
        ('checkpoint, "_write_shard", stop', None),
    ],
)
def test_a_signal_during_start_up_an_evaluation_or_a_save_is_safe(out, moment, step):
    patch = f"stop = send(signal.SIGTERM)\nif RANK == 1: before({moment})"
    run(2, out, MOE, "--save-every 1", patch=patch)
    assert_stopped_and_resumable(2, out, MOE, step)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_signal_while_torch_is_still_being_imported_is_safe(out):
    job = torchrun(2, out, MOE)
    worker = wait_until(job.workers)[0]
    wait_until(lambda: "torch.distributed.run" not in Path(f"/proc/{worker}/cmdline").read_text())
    wait_until(lambda: "libtorch" in Path(f"/proc/{worker}/maps").read_text())
    os.kill(worker, signal.SIGTERM)
    job.succeeds()
    assert_stopped_and_resumable(2, out, MOE, step=0)


@quick
def test_a_time_limit_saves_and_stops(out):
    patch = 'before(train.Trainer, "step", lambda *_: setattr(time, "monotonic", lambda: 1e12), 3)'
    run(2, out, MOE, "--time-limit 3600", patch=f"if RANK == 1: {patch}")
    assert_stopped_and_resumable(2, out, MOE, step=3)


@pytest.mark.parametrize("name", ["TERM", "USR1", "KILL"])
def test_a_signal_to_the_launcher_or_its_death_saves_and_leaves_no_orphan(out, name):
    patch = """
        def wait_to_be_stopped(run):
            while run.trainer.state.step == 2 and not run.lifeline.wants_to_stop():
                time.sleep(0.01)
        before(train._Run, "_votes", wait_to_be_stopped)
    """
    job = torchrun(2, out, MOE, patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    assert len(job.workers()) == 2
    job.launcher.send_signal(getattr(signal, f"SIG{name}"))
    job.wait()  # for the workers too
    assert_stopped_and_resumable(2, out, MOE, step=3)


# --- Failing -------------------------------------------------------------------------------------


def test_a_crash_on_a_later_pipeline_stage_is_shown_with_its_traceback(out):
    patch = 'before(model._Head, "forward", fail(ZeroDivisionError("the cause")), call=7)'
    with pytest.raises(AssertionError) as failure:
        torchrun(2, out, "--pp 2", patch=patch).succeeds()
    root_cause = str(failure.value).split("Output:")[0]
    assert "ZeroDivisionError: the cause" in root_cause and "injected_fault" in root_cause
    report = json.loads((out / "status.json").read_text())
    assert (report["state"], report["rank"]) == ("failed", 1)


def test_a_hung_rank_ends_the_job_at_the_timeout_and_is_shown_where_it_hangs(out):
    patch = """
        def hang_for_ever(*_):
            threading.Event().wait()
        if RANK == 1:
            before(train.Trainer, "step", hang_for_ever, call=3)
    """
    job = torchrun(2, out, "--timeout 5", patch=patch)
    wait_until(lambda: steps_logged(out) == 2)
    began = time.monotonic()
    assert "hang_for_ever" in job.fails().error
    assert time.monotonic() - began < 25  # torchrun alone would wait 30 s more
    assert status(out) == ("failed", 2)


@pytest.mark.parametrize("nodes", [1, 2])
def test_max_restarts_recovers_from_a_killed_worker_unaided(out, nodes):
    patch = f"""
        def die_once(*_):
            if RANK == 1 and not os.path.exists({str(out / "died")!r}):
                open({str(out / "died")!r}, "w").close()
                send(signal.SIGKILL)()
        before(train.Trainer, "step", die_once, call=6)
    """
    how = {"patch": patch, "options": f"--max-restarts 2 --nnodes {nodes}", "port": free_port()}
    for job in [torchrun(2 // nodes, out, MOE, "--save-every 2", **how) for _ in range(nodes)]:
        job.succeeds()
    assert_same_run(out, calm(2, MOE))
    assert_one_history(out, launches=2)


def test_a_storm_of_kills_at_random_moments_changes_nothing(out):
    rng, survivors = random.Random(0), set()
    flags = (
        f"{MOE} --n-layer 2 --steps 30 --eval-every 10 --pp 2 --ep 2 --micro-batch-size 2 "
        "--save-every 1 --keep-last 2"
    )

    def launches():
        return len(list(out.glob("tensorboard/*")))

    def kill_a_rank(after_step):
        earlier, job = launches(), start(4, out, flags)
        if after_step:  # else during start-up
            wait_until(
                lambda: job.finished() or (launches() > earlier and steps_logged(out) >= after_step)
            )
        time.sleep(rng.random() * 0.05)  # the random moment within a step
        if not job.finished():
            os.kill(rng.choice(job.pids()), signal.SIGKILL)
        assert job.wait().code in (0, -signal.SIGKILL), job.output

    for step in [0, *sorted(rng.choices(range(1, 26), k=11)), 0]:
        kill_a_rank(step)
        survivors.add(checkpoint.latest(out))
    assert len(survivors) > 4
    assert_same_run(run(4, out, flags), calm(4, flags))
    assert_one_history(out, launches())


POISON = """
    def poison(data_parallel):
        if RANK == int(os.environ["WORLD_SIZE"]) - 1 and trainers[0].state.step + 1 in {steps}:
            data_parallel.buckets[-1].grads.fill_(float("nan"))
    trainers = []
    before(train.Trainer, "step", lambda trainer, *_: trainers.append(trainer), call=1)
    before(parallel.DataParallel, "squared_norm", poison)
"""


@quick
def test_a_non_finite_gradient_on_one_rank_skips_the_update_on_all(out, tmp_path):
    patch = POISON.format(steps=(3, 4))
    before = checkpoint.read_tensors(checkpoint.latest(run(2, out, "--pp 2 --stop-after 2")))
    path = checkpoint.latest(run(2, out, "--pp 2 --stop-after 4", patch=patch))
    assert checkpoint.read_state(path) == checkpoint.TrainState(4, 32, 16, 22)
    assert all(torch.equal(t, before[name]) for name, t in checkpoint.read_tensors(path).items())
    assert ["grad_norm" not in line for line in metrics(out)] == [False, False, True, True]
    assert_same_run(run(2, out, "--pp 2"), run(1, tmp_path / "alone", patch=patch), 1e-9)


@quick
def test_three_non_finite_gradients_in_a_row_fail_the_run(out):
    job = start(2, out, "--save-every 1", patch=POISON.format(steps=(3, 4, 5))).fails()
    assert "--lr" in job.error
    assert (status(out), saved(out)) == (("failed", 5), [1, 2])


@quick
def test_weights_that_are_not_finite_are_never_saved(out):
    start(0, out, "--dtype float32 --lr 1e18 --weight-decay 1e18 --save-every 1").fails()
    for step in saved(out):
        tensors = checkpoint.read_tensors(out / "checkpoints" / f"step_{step:08d}")
        assert all(tensor.isfinite().all() for tensor in tensors.values())
    saver, box = (
        checkpoint.Checkpointer(out),
        checkpoint.Box("x", (1,), 0, torch.tensor([math.inf])),
    )
    saver.save(checkpoint.TrainState(step=99), [box], {})
    with pytest.raises(checkpoint.CheckpointError, match="not finite"):
        saver.poll(wait=True)
    assert status(out)[0] == "failed" and 99 not in saved(out)


# --- Bad input gets one line, with a remedy ------------------------------------------------------


@quick
@pytest.mark.parametrize(
    ("world", "flags", "remedy"),
    [
        (1, "--tp 2", "--nproc-per-node 2"),
        (3, "--tp 3", "make --tp 2"),
        (4, "--tp 4 --n-kv-head 2", "make --tp 2"),
        (2, "--tp 2 --seq-len 7", "--seq-len 8"),
        (2, "--tp 2 --ffn-hidden 33", "--ffn-hidden 34"),
        (5, "--pp 5", "--n-layer 5"),
        (4, "--pp 4 --schedule interleaved", "--n-layer 8"),
        (2, "--pp 2 --virtual-stages 2", "--schedule interleaved"),
        (2, "--ep 2", "--n-expert 4"),
        (2, "--ep 2 --n-expert 3", "--n-expert 4"),
        (2, "--ep 2 --etp 2 --n-expert 4", "--ep x --etp 2"),
        (4, "--optimizer-instances 3", "--optimizer-instances 2"),
        (3, "", "--global-batch-size 9"),
        (1, "--micro-batch-size 3", "--micro-batch-size 2"),
        (1, "--n-embd 18", "--n-embd 20"),
        (1, "--n-embd 20", "--n-embd 24"),
        (1, "--n-expert 1", "--moe-top-k 1"),
        (1, "--nproc-per-node 4", "before the script"),
        (1, "--n-lay 2", "did you mean --n-layer"),
        (1, "--steps ten", "--steps"),
        (1, "--dropout 1", "below 1"),
        (1, "--lr nan", "at least 0"),
        (1, "--vocab-size 100", "--vocab-size 256"),
        (1, "--data /no/such/file", "/no/such/file"),
        (1, "--config /no/such.toml", "/no/such.toml"),
        (1, "--seq-len 1000", f"--seq-len {len(TEXT) - len(TEXT) * 9 // 10 - 1}"),
    ],
)
def test_an_impossible_run_is_refused_with_a_value_that_works(world, flags, remedy):
    with pytest.raises(train.UsageError) as refusal:
        plan(TINY, flags, world=world)
    assert remedy in str(refusal.value) and "\n" not in str(refusal.value)


@quick
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("n_layers = 2", "--n-layer"),
        ('n_layer = "2"', "int"),
        ("n_layer = true", "int"),
        ('schedule = "fast"', "gpipe"),
        ("[model]\nn_layer = 2", "top level"),
        ("n_layer: 2", "line 1"),
    ],
)
def test_a_bad_config_file_is_refused_by_key(tmp_path, text, named):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(train.UsageError, match=named):
        plan(["--config", tmp_path / "run.toml"])


@quick
def test_flags_override_the_config_file_and_may_use_underscores(tmp_path):
    (tmp_path / "run.toml").write_text(
        "n-layer = 3\nn_head = 2\nlr = 1\nrecompute = true", "utf-16"
    )
    cfg = plan(["--config", tmp_path / "run.toml"], "--n_head=8 --no-recompute").cfg
    assert (cfg.n_layer, cfg.n_head, cfg.lr, cfg.recompute) == (3, 8, 1.0, False)
    for preset in (ROOT / "configs").glob("*.toml"):
        assert train.parse_flags(["--config", str(preset)])


@quick
def test_no_flag_collides_with_torchruns():
    from torch.distributed.run import get_args_parser

    for name in train._FIELDS:
        for flag in f"--{name}", train._dashed(name):
            assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [
                flag,
                "1",
            ]


@quick
def test_a_refusal_is_one_line_on_the_console_and_in_torchruns_error_file(out):
    job = torchrun(2, out, "--global-batch-size 7").fails()
    assert len(job.error.splitlines()) == 1 and "--global-batch-size 8" in job.error
    assert sum(line.startswith("error: ") for line in job.output.splitlines()) == 1
    plain = start(0, out, "--nproc-per-node 4").fails()
    assert (plain.code, len(plain.output.splitlines()), out.exists()) == (2, 1, False)


# --- People's own data ---------------------------------------------------------------------------


def tokens_of(*flags):
    data = plan("--seq-len 4", *flags).data
    return [split.read(0, split.length).tolist() for split in (data.train, data.val)]


@quick
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_gives_the_same_tokens_however_it_was_saved(tmp_path, encoding, newline):
    text = "Déjà vu, 世界 🌍\n" * 10
    content = ("\ufeff" if encoding == "utf-16-be" else "") + text.replace("\n", newline)
    (tmp_path / "Mon Résumé.TXT").write_bytes(content.encode(encoding))
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    first, second = tokens_of(["--data", tmp_path])
    assert bytes(first + second) == text.encode() and len(first) == 9 * len(second)


@quick
def test_a_runs_own_folder_inside_the_data_folder_is_not_data(tmp_path, out):
    (tmp_path / "text.txt").write_text(TEXT)
    run(0, out, MOE, ["--data", tmp_path], "--stop-after 3")
    assert_same_run(run(0, out, MOE, ["--data", tmp_path]), calm(0, MOE))


def write_tokens(path, kind, tokens):
    tokens = np.array(tokens)
    if kind == "npy":
        np.save(path.with_suffix(".npy"), tokens.astype(np.uint32))
        return path.with_suffix(".npy")
    header, dtype = b"", {"llm.c 7": "<u4", "megatron": "<i4"}.get(kind, "<u2")
    if kind.startswith("llm.c"):
        magic = (20240520, 1) if kind == "llm.c 1" else (20240801, 7)
        header = struct.pack("<3i", *magic, len(tokens)).ljust(1024, b"\0")
    if kind == "megatron":  # two sequences
        index = struct.pack(
            "<9sQBQQ2i2q3q", b"MMIDIDX", 1, 4, 2, 3, 3, len(tokens) - 3, 0, 12, 0, 1, 2
        )
        path.with_suffix(".idx").write_bytes(index)
    path.with_suffix(".bin").write_bytes(header + tokens.astype(dtype).tobytes())
    return path.with_suffix(".bin")


@quick
@pytest.mark.parametrize("kind", ["nanogpt", "llm.c 1", "llm.c 7", "megatron", "npy"])
def test_token_files_are_read_in_order_and_a_damaged_one_is_named(tmp_path, kind):
    names = ["train"] if kind == "nanogpt" else ["web_train_000001", "web_train_000002"]
    for name, part in zip(names, np.split(np.arange(900, 1000), len(names)), strict=True):
        write_tokens(tmp_path / name, kind, part)
    val = write_tokens(tmp_path / ("val" if kind == "nanogpt" else "web_val_0"), kind, range(20))
    (tmp_path / "prepare.py").write_text("# not data")
    flags = ["--data", tmp_path, "--vocab-size", 1000]
    assert tokens_of(flags) == [list(range(900, 1000)), list(range(20))]
    if kind in ("nanogpt", "llm.c 1"):
        assert plan("--seq-len 4", flags[:2]).shape.vocab_size == 50257
    else:
        with pytest.raises(train.UsageError, match="--vocab-size"):
            tokens_of(flags[:2])
    with pytest.raises(train.UsageError, match=f"{names[0]}.*token 907 at position 7"):
        tokens_of(flags, "--vocab-size 907")
    os.truncate(val, val.stat().st_size - (1 if kind == "nanogpt" else 4))
    with pytest.raises(train.UsageError, match=f"{val.name} ends at byte {val.stat().st_size}"):
        tokens_of(flags)


@quick
def test_nanogpts_meta_pkl_gives_the_alphabet_and_never_runs_code(tmp_path):
    write_tokens(tmp_path / "train", "nanogpt", [0, 1, 2] * 30)
    meta = {"vocab_size": 3, "itos": dict(enumerate("ab\n")), "stoi": {"a": 0, "b": 1, "\n": 2}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert plan("--seq-len 4", ["--data", tmp_path]).data.tokenizer.about["alphabet"] == list(
        "ab\n"
    )
    train._read_meta.cache_clear()
    (tmp_path / "meta.pkl").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(train.UsageError, match=r"meta\.pkl"):
        tokens_of(["--data", tmp_path])
    assert not (tmp_path / "ran").exists()


@quick
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("latin.txt", "0123456é".encode("latin-1"), "offset 7.*iconv"),
        ("wide.txt", "no BOM".encode("utf-16-le"), "offset 1.*iconv"),
        ("docs.JSONL", b'{"text": "x"}', "tools.prepare"),
        ("docs.parquet", b"PAR1", "tools.prepare"),
        ("docs.txt.gz", b"\x1f\x8b", "tools.prepare"),
        ("huge.txt", None, "256 MiB.*tools.prepare"),
        ("tokens.bin", b"\1\0" * 999, "dtype"),
        ("tokens.npy", b"not numpy", "header"),
    ],
)
def test_what_is_not_text_or_tokens_is_never_trained_on(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content or b"")
    os.truncate(tmp_path / name, len(content) if content else 257 << 20)
    with pytest.raises(train.UsageError, match=f"{name}.*{advice}"):
        tokens_of(["--data", tmp_path / name])


@quick
def test_start_up_reads_no_more_of_ten_billion_tokens_than_of_a_hundred_million(
    tmp_path, monkeypatch
):
    read, real = [], train.Tokens.read
    monkeypatch.setattr(train.Tokens, "read", lambda *args: read.append(args[2]) or real(*args))
    totals = []
    for size in 10**8, 10**10:
        (path := tmp_path / str(size) / "train.bin").parent.mkdir()
        path.touch()
        os.truncate(path, 2 * size)
        read.clear()
        assert trainer(["--data", path]).step()[0]["loss"] > 0
        totals.append(sum(read))
        path.unlink()
    assert totals[1] < 1.3 * totals[0] < 5e7


@quick
def test_a_bad_token_met_in_training_is_named_and_the_work_so_far_is_saved(out, tmp_path):
    path = write_tokens(tmp_path / "train", "npy", np.zeros(1000))
    patch = f"""
        import numpy
        def spoil(*_):
            numpy.load({str(path)!r}, mmap_mode="r+")[:900] = 7777
        before(train.Trainer, "step", spoil, call=4)
    """
    job = start(0, out, ["--data", path], patch=patch).fails()
    assert "train.npy: token 7777 at position" in job.error
    assert (status(out), saved(out)) == (("failed", 3), [3])


# --- The package and its docs --------------------------------------------------------------------


@quick
def test_the_four_modules_alone_learn_from_pythons_own_source(tmp_path):
    for name in "train.py", "model.py", "parallel.py", "checkpoint.py":
        shutil.copy(ROOT / name, tmp_path)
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
    assert len(list(prefix.glob("bin/nanoshard*"))) == 5


@quick
def test_every_function_flag_and_file_that_the_docs_name_exists():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("tools/*.py")]
    code = "\n".join(path.read_text() for path in sources if not path.name.startswith("test_"))
    from torch.distributed.run import get_args_parser

    flags = {train._dashed(name) for name in train._FIELDS} | set(re.findall(r'"(--[\w-]+)"', code))
    flags |= get_args_parser()._option_string_actions.keys()
    flags |= set(re.findall(r"#SBATCH (--[\w-]+)", (ROOT / "configs/slurm.sh").read_text()))
    flags |= {"--logdir"}  # TensorBoard's
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert len(pages) == 5
    for page in pages:
        text = page.read_text()
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= flags, page
        for module, name in re.findall(
            r"`(train|model|parallel|checkpoint)\.(?!py\b|bin\b|NAME)([\w.]+)[`(]", text
        ):
            assert functools.reduce(getattr, name.split("."), sys.modules[module]), page
        for tool in re.findall(r"\btools\.(\w+)", text):
            assert (ROOT / "tools" / f"{tool}.py").exists(), (page, tool)
        for path in re.findall(r"\b(?:configs|tools|docs)/[\w./]*\w", text):
            assert (ROOT / path).exists(), (page, path)
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
