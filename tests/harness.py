"""What the tests share.

Runs are real processes that execute train.py under torchrun, on loopback. They start in two ways:

    torchrun(...)  a launch of its own, for whatever involves the launcher
    start(...)     a share of one launch, which imports everything once and then forks for each rank
                   of each job. That takes a tenth of the time.

Faults come from `patch`: Python source that runs in each rank before train.py's `main`. Modules in
the folder `source` take the place of the project's.
"""

import ast
import atexit
import functools
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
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
import parallel
import support
import train
from test_e2e import free_port

ROOT = Path(__file__).parent.parent
SCRATCH = Path(tempfile.mkdtemp(prefix="nanoshard-tests-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
PATIENCE = 240  # seconds, for anything
quick, soak = pytest.mark.quick, pytest.mark.soak

TEXT = "".join(f"{n} squared is {n * n}, which is {('even', 'odd')[n % 2]}.\n" for n in range(150))
(SCRATCH / "text.txt").write_text(TEXT)
# Dropout is on, clipping is active, and neither the vocabulary nor the validation set divides.
TINY = (
    f"--data {SCRATCH / 'text.txt'} --vocab-size 259 --n-layer 4 --n-head 4 --n-embd 16 "
    "--ffn-hidden 32 --seq-len 8 --global-batch-size 8 --steps 6 --warmup-steps 2 --lr 0.01 "
    "--dropout 0.1 --grad-clip 0.1 --eval-every 2 --eval-tokens 88 --dtype float64 --device cpu"
)
WITHOUT_DATA = TINY.split(maxsplit=2)[2]
DENSE = "--n-kv-head 2 --tie-embeddings"
MOE = "--n-expert 4"
# For --bitwise: sizes that are no multiple of a vector register, and two of the loss's blocks.
ODD = "--n-layer 2 --n-embd 24 --ffn-hidden 38 --vocab-size 2287 --qkv-bias --steps 4 --bitwise"
ODD_BFLOAT16 = f"{ODD} {MOE} --moe-top-k 3 --tie-embeddings --dtype bfloat16"
ODD_FLOAT32 = f"{ODD} {MOE} --moe-every 2 --optimizer muon --dtype float32"
KILL = 'before(train.Trainer, "step", send(signal.SIGKILL), call=2)'  # a patch
# Reduce-scatter and all-gather as NCCL does them. On a CPU they are made of an all-to-all.
AS_ON_A_GPU = "torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals is PARALLEL)"

# --- The harness ---------------------------------------------------------------------------------

ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand ranks would compile the project
ENV["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # scalar kernels take half as long to compile
MOST_RANKS = 16  # that shared jobs have at one time

PRELUDE = """
import builtins, errno, gc, json, os, signal, sys, threading, time, traceback
gc.disable()  # collecting takes a sixth of the imports' time
import torch, torch.distributed as dist
import checkpoint, model, parallel, support, train
gc.freeze(), gc.enable()
RANK, PARALLEL = int(os.environ.get("RANK", 0)), vars(parallel)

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

def wait_for_a_stop(*_):
    while not emergencies[0].is_declared():
        time.sleep(0.01)

emergencies = []
before(checkpoint.Emergency, "__init__", emergencies.append)

def at_exit(check):
    def checked(code, leave=os._exit):
        try:
            check()
        except BaseException:
            traceback.print_exc()
            code = 99
        sys.stderr.flush()
        leave(code)
    os._exit = checked

def fail(error):
    def injected_fault(*_):
        raise error
    return injected_fault
"""

TORCHRUN = "import gc; gc.disable(); from torch.distributed.run import main; gc.freeze(); main()"

WORKER = """
import functools, gc, hashlib, json, os, pathlib, runpy, signal, socket, sys, numpy.random
from multiprocessing.connection import Connection
import torch.distributed.elastic.multiprocessing.errors, tensorboard.summary.writer.record_writer
import support, train
gc.freeze()

def remembered(function, *args):
    "A thousand ranks would spend a sixth of the suite's time on the same few probes."
    key = hashlib.md5(repr((function.__name__, args)).encode()).hexdigest()
    file = pathlib.Path(env["PROBES"] + key)
    if not file.exists():
        (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(function(*args)))
        draft.replace(file)
    return json.loads(file.read_text())

for _ in range(int(sys.argv[2]) - 1):
    if os.fork() == 0:
        break
tests = Connection(socket.create_connection(("127.0.0.1", int(sys.argv[1]))).detach())
inherited = {k: v for k, v in os.environ.items() if k.startswith(("MASTER_", "TORCHELASTIC_"))}
while True:
    try:
        argv, env, log = tests.recv()
    except (EOFError, ConnectionError):
        os._exit(0)
    if (pid := os.fork()) == 0:
        tests.close()
        os.environ.clear()
        os.environ.update((inherited if "RANK" in env else {}) | env)
        support.PARENT = os.getppid()
        if "PROBES" in env:
            for owner, name in (support.probe, "measure"), (support.model_checks, "check_model"):
                setattr(owner, name, functools.partial(remembered, getattr(owner, name)))
        for name in [*sys.modules] if "IS_EDITED" in env else []:
            if name.split(".")[0] in ("train", "model", "parallel", "checkpoint", "support"):
                del sys.modules[name]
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


def words(*parts):
    """A later --data takes the place of TINY's, since two would be refused."""
    found = [word for p in parts for word in (p.split() if isinstance(p, str) else map(str, p))]
    if found.count("--data") + found.count("--mix") > 1 and str(SCRATCH / "text.txt") in found:
        at = found.index(str(SCRATCH / "text.txt"))
        del found[at - 1 : at + 1]
    return found


def strictly(patch):
    """The same source, in which `parallel.x = ...` fails unless `parallel.x` exists. Otherwise a
    patch whose target has been renamed would do nothing, and its test would pass."""
    ours = "checkpoint.", "model.", "parallel.", "support.", "tools.", "train."

    class Checks(ast.NodeTransformer):
        def visit_Assign(self, node):
            targets = [
                part for target in node.targets for part in getattr(target, "elts", [target])
            ]
            names = [name for name in map(ast.unparse, targets) if name.startswith(ours)]
            return [*ast.parse("\n".join(names)).body, node]

    return ast.unparse(Checks().visit(ast.parse(patch)))


class Job:
    """Processes that a test started. Whatever is left of them is killed when the test ends."""

    live = []

    def __init__(self, patch, entry, source=None):
        self.folder = Path(tempfile.mkdtemp(dir=SCRATCH))
        self.log = self.folder / "log"
        self.log.touch()
        self.script = [str(ROOT / "train.py")] if entry == "train" else ["-m", entry]
        if patch is not None or source:
            self.script = [str(self.folder / "patched.py")]
            main = f"import {entry}\n{entry}.main()\n"
            first = f"import sys\nsys.path.insert(0, {str(source)!r})" if source else ""
            body = strictly(textwrap.dedent(patch or ""))
            Path(self.script[0]).write_text(first + PRELUDE + body + "\n" + main)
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
            [sys.executable, "-c", TORCHRUN],
            f"--nproc-per-node {ranks} --local-addr 127.0.0.1",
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
        launch = Launch(1, [server.getsockname()[1], MOST_RANKS], script=[SCRATCH / "worker.py"])
        Job.live.remove(launch)
        atexit.register(lambda: (launch.kill(), launch.wait()))
        return [Connection(server.accept()[0].detach()) for _ in range(MOST_RANKS)]


class Share(Job):
    """With `ranks` 0 there is no launcher to be seen, as in plain `python train.py`."""

    def __init__(self, ranks, argv, patch=None, entry="train", source=None):
        super().__init__(patch, entry, source)
        self.running, self.codes = {}, {}
        for rank in range(ranks or 1):
            env = ENV | {"TORCHELASTIC_ERROR_FILE": str(self.folder / f"error{rank}.json")}
            if source:
                env["IS_EDITED"] = "1"
            elif not re.search(r"model|parallel\.|torch\.", (patch or "").replace(AS_ON_A_GPU, "")):
                env["PROBES"] = str(SCRATCH / "probe_")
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


def torchrun(ranks, out, *flags, **how):
    return Launch(ranks, words(TINY, ["--out-dir", out], *flags), **how)


def start(ranks, out, *flags, patch=None, source=None):
    return Share(ranks, words(TINY, ["--out-dir", out], *flags), patch, source=source)


def bare(out, *flags, ranks=0, **how):
    """A launch that has forgotten TINY."""
    return Share(ranks, words(["--out-dir", out], *flags), **how)


def run(ranks, out, *flags, patch=None):
    start(ranks, out, *flags, patch=patch).succeeds()
    return out


@functools.cache
def calm(ranks, *flags):
    """An undisturbed run to compare with."""
    return run(ranks, Path(tempfile.mkdtemp(dir=SCRATCH)), *flags)


def plan(*flags, world=1):
    with support.errors.one_line_errors():
        return support.settings.resolve(support.flags.parse_flags(words(*flags)), world)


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


def launches(out):
    return [json.loads(line) for line in (out / "launches.jsonl").read_text().splitlines()]


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def digest(out):
    return json.loads((out / "status.json").read_text()).get("digest")


def saved(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step_*"))


def contents(folder):
    """Every file's time and bytes, but for the note of a refused launch in status.json."""
    files = (path for path in folder.rglob("*") if path.is_file())
    found = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}
    if (path := folder / "status.json") in found:
        found[path] = json.dumps(json.loads(found[path][1]) | {"refused": None})
    return found


def assert_same_run(out, expected, tolerance=0.0):
    """Every logged number, counter, weight and moment. With no tolerance, bit for bit."""
    assert status(out) == status(expected) and (tolerance or digest(out) == digest(expected))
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


def trainer(*flags):
    cfg, shape, data = plan(TINY, *flags)
    result = train.Trainer(cfg, shape, data, parallel.Mesh(shard_weights=cfg.shard_weights))
    result.model.initialize(cfg.seed, cfg.init_std)
    return result


def grad_of(param):
    """In a trainer of one process, whose share is all of the parameter."""
    return param.shard.share.grad.view(param.shape)


def empty_batch():
    return trainer().model.batch(torch.zeros(1, 9), torch.ones(1, 8, dtype=torch.bool))


def n_parameters(shape):
    return support.outline.count_parameters(shape, 8)[0]


def mesh_of(rank, world, **layout):
    cfg = support.config.Config(**layout)
    return parallel.build_mesh(cfg, rank, world, torch.device("meta"), tuple)


def on_meta(the_plan, rank, world):
    """One rank's trainer without values or peers."""
    mesh = parallel.build_mesh(the_plan.cfg, rank, world, torch.device("meta"), tuple)
    return train.Trainer(*the_plan, mesh)


def tokens_of(*flags):
    data = plan("--seq-len 4", *flags).data
    return [
        split.read(0, split.length)["token"].tolist()
        for split in (data.corpora[0].train, data.corpora[0].val)
    ]


def sequences_of(split, numbers, seq_len):
    rows = [split.window(number) for number in numbers]
    assert len(rows[0]) == seq_len + 1
    return support.loader.Sequences.of(rows, masked=True)


def windows_of(*which):
    return sequences_of(*which).windows.numpy()


def scored_of(*which):
    return sequences_of(*which).scored.numpy()


def starts_of(*which):
    return sequences_of(*which).starts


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


def tool(name, *argv, patch=None):
    return Share(0, words(*argv), patch, entry=f"tools.{name}")


def planned(*flags):
    """The layouts of tools.plan, in this process."""
    import tools.plan

    result = Path(tempfile.mkdtemp(dir=SCRATCH), "plan.json")
    tools.plan._plan(words(["--json", result], *flags))
    return json.loads(result.read_text())


def write_chat(path, lengths, seq_len=None):
    """Conversations of these lengths as tools.prepare writes them, the second half of each scored.
    With `seq_len`, each has a window to itself."""
    rng, parts = np.random.default_rng(0), []
    for length in lengths:
        parts.append(part := np.zeros(seq_len or length, support.token_files.marked("<u2")))
        part["token"][:length] = rng.integers(1, 256, length)
        part["scored"][length // 2 : length], part["first"][0] = True, True
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.concatenate(parts))
    record = {"tokenizer": {"kind": "bytes", "size": 256}, "shards": [], "seq_len": seq_len}
    path.with_name("dataset.json").write_text(json.dumps(record))
    return path


def new_tokenizer(folder, size):
    import tokenizers

    built = tokenizers.ByteLevelBPETokenizer()
    built.train_from_iterator([TEXT], size, special_tokens=["<|endoftext|>"], show_progress=False)
    folder.mkdir(exist_ok=True)
    built.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return built


def prepare(tmp_path, *argv, tokenizer="bpe", patch=None):
    flags = ["--tokenizer", tmp_path / tokenizer, "--out", tmp_path / "tokens"]
    return tool("prepare", flags, *argv, patch=patch)


def prepare_here(tmp_path, *argv, tokenizer="bpe", out="tokens"):
    """tools.prepare in this process. Returns the folder."""
    import tools.prepare

    flags = ["--tokenizer", tmp_path / tokenizer, "--out", tmp_path / out]
    with support.errors.one_line_errors():
        tools.prepare._prepare(words(flags, *argv))
    return tmp_path / out


def edited(folder, title=None, diff=None):
    """A folder with the sources as a diff leaves them: by default the docs' of this title."""
    if diff is None:
        section = (ROOT / "docs/changing.md").read_text().split(f"### {title}\n")[1]
        diff = re.search(r"```diff\n(.*?)```", section, re.S)[1]
    for name in "train.py", "model.py", "parallel.py":
        shutil.copy(ROOT / name, folder)
    for part in f"model.py\n{diff}".split("--- "):
        name, _, hunks = part.partition("\n")
        if name.startswith("support/"):
            shutil.copytree(ROOT / "support", folder / "support")
        source = (folder / name).read_text()
        for hunk in filter(None, hunks.split("@@\n")):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (folder / name).write_text(source)
    return folder
