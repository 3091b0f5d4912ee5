"""One launch of a run, and its watchdog. train.py decides what happens when, and tells this."""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import support
from checkpoint import Box, Emergency, Manifest, Ranks, TrainState
from support import RunError, UsageError, bitwise, config, devices, edit_checks, logs, run_record
from support.optimizers import learning_rate
from support.run_folder import MILESTONE, RunFolder, may_restart
from support.run_record import Plan
from support.token_files import listed


@contextlib.contextmanager
def launch(argv: Sequence[str], emergency: Emergency) -> Iterator["Job"]:
    """Start this rank. If it fails, tell status.json why."""
    born, folder, rank = time.monotonic(), RunFolder(), devices.from_launcher("RANK")
    watchdog, given = Watchdog(emergency, folder), None
    support.hold_signals(False)
    try:
        with support.one_line_errors():
            with support.user_errors():
                given = config.parse_flags(argv)
                folder.path = Path(given.get("out_dir", config.Config.out_dir))
                plan = run_record.resolve(given, devices.from_launcher("WORLD_SIZE"), resuming=True)
            # torchrun signals a rank's children too, and a compiler that died of it would fail the
            # run before its save. They inherit this mask; the watchdog gets the signal.
            support.hold_signals(plan.cfg.compile)
            emergency.deadline = born + given.get("time_limit", math.inf)
            yield Job(plan, given, list(config.doubts(plan.cfg, argv)), watchdog)
    except Exception as error:
        watchdog.failing = True
        lost_peer = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if lost_peer and not support.says_it_all(error):
            error.args = (f"a peer of rank {rank} did not answer, or has ended: {error}",)
        cause = f"{type(error).__name__}: {error}"
        folder.report("failed", watchdog.state.step, rank=rank, error=cause)
        if not folder.is_open and rank == 0 and given is not None:
            folder.note_refusal(cause)
        time.sleep(2.5 if lost_peer else 0)  # torchrun blames the earliest failure, in seconds
        raise


class Job:
    """Every rank has one, and makes the same calls. Only rank 0 writes logs. A `trainer` is a
    `train.Trainer`: nothing in support/ imports train.py."""

    def __init__(self, plan: Plan, given: dict, doubts: list[str], watchdog: "Watchdog") -> None:
        self.plan, (self.cfg, self.shape, self.data) = plan, plan
        self._given, self._doubts, self._watchdog = given, doubts, watchdog
        cfg, folder, timeout = plan.cfg, watchdog.folder, timedelta(seconds=plan.cfg.timeout)
        watchdog.timeout, watchdog.joining_since = cfg.timeout, time.monotonic()
        folder.launch = devices.connect(timeout)
        writers = Ranks(dist.new_group(None, timeout, "gloo") if dist.is_initialized() else None)
        watchdog.joining_since = None

        self.ranks, self._folder = Ranks(dist.group.WORLD), folder
        self._console = logs.Console(silent=self.ranks.rank > 0)
        folder.enter(self.ranks, self._console.warn)
        self.saver = checkpoint.Checkpointer(folder.name, writers, folder.launch, folder.warn)
        self.mesh = devices.start_mesh(cfg)
        watchdog.enforce_timeout = devices.uses_nccl(cfg) and self.ranks.size > 1
        if cfg.device == "cpu" != given.get("device") and torch.cuda.device_count():
            doubts.append(f"running on the CPU, because {devices.why_not_the_gpus()}")
        self._resumed, self._origin, self._fresh = False, dict[str, Any](), list[str]()
        self._continued: Manifest = {}  # of the checkpoint that is resumed or branched from
        self._history: logs.History | None = None

    def check_is_same_run(self, path: Path, manifest: Manifest, _: TrainState) -> None:
        """Refuse the folder's newest checkpoint if it is of another run."""
        run_record.check_same_run(self.plan, path, manifest, free=None)
        self._resumed, self._continued = True, manifest
        self._origin = run_record.origin_of(manifest)

    def start_from_other_run(self, trainer: Any) -> None:
        """Load the checkpoint of --init-from or --branch-from. A flag that names a live run means a
        later step each time, so a launch that starts again takes what the earlier one took."""
        cfg, named = self.cfg, os.path.realpath(self.cfg.branch_from or self.cfg.init_from or "")
        earlier = self.ranks.on_rank_0(self._folder.read).get("source", {})
        wanted = earlier["checkpoint"] if earlier.get("named") == named else named
        if not os.path.exists(wanted):
            raise UsageError(f"the run began from {wanted}, which is gone: use a new --out-dir")
        with run_record.source(wanted, self.ranks) as (path, manifest):
            if cfg.branch_from:
                run_record.check_same_run(self.plan, path, manifest, free=self._given)
                self._continued = manifest
            self._folder.source = {"named": named, "checkpoint": os.path.realpath(path)}
            self._origin = run_record.new_origin(cfg, manifest)
            self._fresh = run_record.start_from(trainer, path, manifest) or []

    def has_logged_evaluation(self, step: int) -> bool:
        metrics = self._folder.path / "metrics.jsonl"
        line = self.ranks.on_rank_0(lambda: self._resumed and logs.take_back(metrics, step)[2])
        return b'"val_loss"' in (line or b"")

    def already_finished(self, trainer: Any) -> int:
        """In place of `begin`, where there is nothing to do. Returns the exit code."""
        self._open(trainer, "already finished, so no setting has an effect; raise --steps to go on")
        status = self._folder.read()
        self._folder.is_open = status.get("state") != "finished" or "refused" in status
        return self.end(trainer, is_complete=True)

    def begin(self, trainer: Any) -> None:
        """Print the opening lines and open the logs."""
        cfg, folder, step = self.cfg, self._folder, trainer.state.step
        self._open(trainer, f"{'resumed' if self._resumed else 'branched'} from step {step}")

        def open_logs() -> None:
            if not self._resumed and folder.read():
                folder.warn(f"the last launch left no checkpoint; starting again from step {step}")
            folder.report("running", step)
            self._history = logs.History(folder.path, step if self._resumed else None, cfg)
            self.saver.before_commit = self._history.sync  # a checkpoint is never ahead of the logs

        self.ranks.on_rank_0(open_logs)
        self.saver.out_dir = folder.path
        self.saver.after_commit = lambda: folder.prune(cfg.keep_last, cfg.keep_every)
        trainer.pipeline.observers.append(self._watchdog.observe)

    def _open(self, trainer: Any, going_on: str) -> None:
        cfg, ranks, folder, say = self.cfg, self.ranks, self._folder, self._console.say
        state = self._watchdog.state = trainer.state
        self._model, self._first_step = trainer.model, state.step + 1
        shares = trainer.data_parallel.shares
        held = sum(len(s.weights) if cfg.shard_weights else s.shard.param.numel() for s in shares)
        left = max(0, cfg.steps - state.step) * cfg.global_batch_size
        order, samples = trainer.loader.order, state.consumed_train_samples + left
        epochs = [float(order.epochs(n, samples)) for n in range(len(self.data.corpora))]
        say("\n".join(logs.opening_lines(self.plan, ranks.together(lambda: held), epochs)))
        if self._fresh:
            say(f"new     not in the checkpoint, so they start fresh: {listed(self._fresh)}")
        if cfg.bitwise:
            each = ranks.together(lambda: bitwise.conditions(cfg))
            self._doubts += bitwise.differences(self._continued.get("bitwise"), each)
        if self._continued:
            say(going_on)
            old = run_record.old_config(self._continued)
            for name in sorted(config.FIELDS.keys() - {*config.SHAPE, "out_dir"} | {"rope_theta"}):
                if vars(old)[name] != vars(cfg)[name] and not name.endswith("_from"):
                    say(f"changed {config.dashed(name)} {vars(old)[name]} -> {vars(cfg)[name]}")
            was, now = (learning_rate(each, max(1, state.step)) for each in (old, cfg))
            if 0 < state.step < cfg.steps and not math.isclose(was, now, rel_tol=0.01):
                self._doubts.append(f"the learning rate jumps from {was:.3g} to {now:.3g}")
        for doubt in self._doubts:
            folder.warn(doubt)
        ranks.on_rank_0(lambda: folder.tidy(self.saver.damaged, is_new=not self._resumed))
        folder.is_open = True

    def end(self, trainer: Any, is_complete: bool) -> int:
        """After the last save. Returns the exit code."""
        step, ranks, folder = trainer.state.step, self.ranks, self._folder
        # All ranks of a dead launcher have to say so, and some watchdog may not have looked yet.
        orphaned = "the launcher died" if may_restart() and os.getppid() != support.PARENT else None
        reasons = ranks.together(lambda: self._watchdog.emergency.reason or orphaned)
        digest = self.cfg.bitwise and bitwise.digest(trainer.boxes(once=True), ranks)
        more = {"digest": digest} if digest else {}
        restart = not is_complete and should_restart(reasons, folder.launchers)
        if ranks.rank == 0 and step >= self.cfg.steps and is_complete:
            folder.report("finished", step, **more)
            self._console.say(f"finished; saved {checkpoint.latest(folder.path.resolve())}")
        elif ranks.rank == 0:
            reason = next(filter(None, reasons), "--stop-after")
            folder.report("stopped", step, reason=reason, **more)
            advice = "the others go on" if restart else "run again to go on"
            self._console.say(f"stopped by {reason}, and saved at step {step}; {advice}")
        if digest:
            self._console.say(f"digest {digest}")
        ranks.together(lambda: None)  # once a rank has failed, torchrun ends the others
        return 75 if restart else 0  # EX_TEMPFAIL: torchrun restarts only workers that have failed

    def fail_as_diverged(self, skips: int = 0) -> NoReturn:
        """The save under way is finished first. This state is not worth saving."""
        self.saver.wait()
        gradients = f"{skips} gradients in a row were {logs.bad_gradient(self.cfg)},"
        symptom = gradients if skips else "the validation loss is not finite"
        raise RunError(f"{symptom} at step {self._watchdog.state.step}: lower --lr")

    def speed_since(self, began: float) -> dict[str, float]:
        return logs.measure(self.plan, self.ranks.size, time.perf_counter() - began)

    def log(self, metrics: dict[str, Any], losses: dict[str, float] | None = None) -> None:
        """One step's line, with each source's validation loss if it was evaluated."""
        if losses is not None and len(losses) < len(self.data.corpora):
            self._folder.warn("some data has no scored validation token: raise --eval-tokens")
        if losses:  # their mean is by the sources' shares
            shares = {c.name: c.share for c in self.data.corpora if c.name in losses and c.share}
            mean = sum(float(shares[name] / sum(shares.values())) * losses[name] for name in shares)
            each = {f"val_loss/{name}": loss for name, loss in losses.items() if name}
            metrics = metrics | {"val_loss": mean} | each
        if self._history and metrics.keys() - {"step"} and not self._folder.is_superseded():
            self._history.add(metrics)
            self._console.progress(metrics, self.cfg)
            if not self._folder.is_locked():
                self._watchdog.emergency.declare("its folder is gone")  # the save will say so
            if metrics["step"] % self.cfg.log_every == 0:
                self._folder.report("running", metrics["step"])
        # As well as before each save, which may be far off. Not while an error is on its way.
        if metrics["step"] == self._first_step and sys.exception() is None:
            edit_checks.check_buffers_agree(self._model, self.ranks)

    def checkpoint_of(self, trainer: Any) -> tuple[list[Box], Manifest, dict[str, bytes]]:
        """For a save that begins now: my boxes, the manifest's account of the run, and the small
        files to keep beside it."""
        step, every = trainer.state.step, self.cfg.keep_every
        self.saver.wait()
        if not self.ranks.on_rank_0(self._folder.is_locked):
            problem = f"{self.cfg.out_dir} or its .lock was deleted, so step {step} is not saved"
            raise RunError(f"{problem}: run again to go on from whatever checkpoint is left")
        edit_checks.check_buffers_agree(trainer.model, self.ranks)
        self._watchdog.saving = self._watchdog.emergency.reason is not None
        marker = {MILESTONE: b""} if every and step % every == 0 else {}
        about = run_record.describe(trainer, self.data, self._origin)
        return trainer.boxes(once=True), about, self.data.tokenizer.files | marker


def should_restart(reasons: list[str | None], launchers: list[str]) -> bool:
    """Given each rank's reason to stop: whether some nodes are going, and the rest should go on. A
    scheduler takes a node away by these three, while SIGINT and SIGUSR1 stop the whole job."""
    going = "SIGTERM", "SIGHUP", "the launcher died"
    ranks = list(zip(launchers, reasons, strict=True))
    staying = {launcher for launcher, reason in ranks if reason not in going}
    is_undisturbed = not any(reason for launcher, reason in ranks if launcher in staying)
    return may_restart() and 0 < len(staying) < len({*launchers}) and is_undisturbed


class Watchdog:
    """A thread that acts when the training thread cannot: it is stuck, busy or left alone."""

    SECOND_CTRL_C = 5.0  # seconds; one that comes sooner is a bounce, or torchrun repeating it

    def __init__(self, emergency: Emergency, folder: RunFolder) -> None:
        self.emergency, self.folder, self.state = emergency, folder, TrainState()
        self.timeout = math.inf  # --timeout, once it is known
        self.enforce_timeout = False  # NCCL's own ends in an abort from C++, with no report
        self.joining_since: float | None = None
        self.saving = False  # the last save has begun, and Ctrl-C is not to cut it short
        self.failing = False  # the training thread is reporting an error of its own
        self._beat = self._looked = self._moved = time.monotonic()
        self._place, self._signalled, self._first_ctrl_c = object(), False, math.inf
        # Python's handlers wait for the training thread. A byte comes through this pipe at once.
        self._signals, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def observe(self, what: object, batch: object) -> contextlib.AbstractContextManager:
        """For `Pipeline.observers`: each step and each batch of an evaluation is a sign of life."""
        self._beat = time.monotonic() if what == "data" else self._beat
        return contextlib.nullcontext()

    def _watch(self) -> None:
        support.hold_signals(False)  # for this thread, so that the training thread can block them
        while not self.failing:
            if select.select([self._signals], [], [], 0.25)[0]:
                self._signalled = True
                if signal.SIGINT in os.read(self._signals, 4096):
                    self._answer_ctrl_c(time.monotonic())
            if "TORCHELASTIC_RUN_ID" in os.environ:
                self._check_launcher(time.monotonic())
                self._check_peers(time.monotonic())

    def _answer_ctrl_c(self, now: float) -> None:
        if now > self._first_ctrl_c + self.SECOND_CTRL_C and not self.saving:
            self.folder.report("failed", self.state.step, error="Ctrl-C twice, without a save")
            os._exit(130)
        if self._first_ctrl_c == math.inf and devices.from_launcher("LOCAL_RANK") == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"\nfinishing the step to save it; Ctrl-C after 5 s quits at once\n")
        self._first_ctrl_c = min(self._first_ctrl_c, now)

    def _check_launcher(self, now: float) -> None:
        if os.getppid() != support.PARENT:
            self.emergency.declare("the launcher died")
            if not self.folder.is_open:  # nothing to save, and no launcher to join through
                os._exit(1)
        waited = now - (self.joining_since or now)
        if waited > 15 and self._signalled:  # it was told to stop, and the others do not come
            os._exit(1)
        # A launcher that died before we could note our parent shows only by its closed store.
        if waited > 2 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            try:
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                socket.create_connection(address, 5).close()
            except OSError as error:
                if isinstance(error, ConnectionRefusedError):
                    os._exit(1)

    def _check_peers(self, now: float) -> None:
        """A peer that gives up says so in status.json. The file system is shared by all ranks, so
        look there rarely, or with a reason: a signal, or silence for as long as a peer waits."""
        frame = _training_frame()
        place = self._beat, id(frame), frame.f_lasti  # the frame itself would keep its tensors
        self._place, self._moved = place, self._moved if place == self._place else now
        is_stuck = self.enforce_timeout and now > self._moved + self.timeout
        if is_stuck:
            error = f"TimeoutError: this rank or a peer did not answer for {self.timeout:g} s"
            rank = devices.from_launcher("RANK")
            self.folder.report("failed", self.state.step, rank=rank, error=error)
        is_due = now > min(self._beat + self.timeout - 1, max(self._beat, self._looked) + 30)
        if self._signalled or is_due:
            self._looked, is_stuck = now, is_stuck or self.folder.launch_has_failed()
        if is_stuck:
            # torchrun blames the earliest failure, so a rank that only waits lets the culprit go
            # first. One that is about to report an error of its own is left to do that.
            waiting = "parallel.py", "checkpoint.py", "distributed_c10d.py"
            time.sleep(2.5 if frame.f_code.co_filename.endswith(waiting) else 0.75)
            if not self.failing:
                support.run_and_exit(_report_being_stuck)


def _training_frame() -> Any:
    return sys._current_frames()[threading.main_thread().ident or 0]


@record
def _report_being_stuck() -> None:
    stack = "".join(traceback.format_stack(_training_frame()))
    raise TimeoutError(f"rank {devices.from_launcher('RANK')} is stuck at\n{stack}")
