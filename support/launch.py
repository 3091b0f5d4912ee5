"""One launch of a run, around its training: it joins the ranks, and keeps the run's records.

train.py calls `start_launch`, `admit`, `begin`, `log`, `prepare_save` and `end`, in this order.
"""

import contextlib
import math
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import support
from checkpoint import Checkpoint, Emergency, Json, Manifest, TrainState
from support import admission, ending, launches, metrics, opening, pruning, rendezvous, status
from support.config import Config
from support.console import Console
from support.errors import RunError, UsageError, attempt, on_every_rank, on_rank_0, one_line_errors
from support.flags import parse_flags
from support.gpu_memory import too_small
from support.logs import History
from support.probe import SOURCE
from support.run_folder import RunFolder
from support.settings import Plan
from support.watchdog import Watchdog, waits_for_a_peer, why_late


@contextlib.contextmanager
def start_launch(argv: Sequence[str], emergency: Emergency, script: str) -> Iterator["Launch"]:
    """Join the other ranks. If the launch fails from here on, status.json says why."""
    launch = Launch(argv, emergency)
    try:
        with one_line_errors():
            launch.join(Path(script))
            try:
                yield launch
            except torch.OutOfMemoryError as error:
                raise launch.if_out_of_memory or error from None
    except Exception as error:
        launch.fail(error)
        raise


class Launch:
    """Every rank has one, and makes the same calls. Only rank 0 writes the records."""

    def __init__(self, argv: Sequence[str], emergency: Emergency) -> None:
        self._argv = list(argv)
        self._emergency = emergency
        self._parent_lock = contextlib.ExitStack()
        self._state: TrainState | None = None  # the trainer's, once the launch has its line
        self._history: History | None = None  # on rank 0
        self.is_evaluated = False  # whether the step at which the run stands has its evaluation
        self.if_out_of_memory: RunError | None = None  # names a micro-batch size that fits
        self.folder = RunFolder(Path(), "", print)  # until `join` knows which
        self.watchdog = Watchdog(emergency, self._report_failure)

    def join(self, script: Path) -> None:
        """Parse the flags, connect to the other ranks and find the run's folder. Bad flags are
        refused only after joining, so that no other rank is left waiting."""
        born = time.monotonic()
        self._sources = launches.sources(script)
        flags = attempt(lambda: parse_flags(self._argv))
        self._timeout = Config.timeout
        if not isinstance(flags, RunError):
            self._timeout = flags.get("timeout", Config.timeout)
        name, self.ranks, self.writers = rendezvous.connect(self._timeout)
        self.watchdog.has_joined = True
        self._flags: Json = on_every_rank(self.ranks, lambda: flags)
        self._emergency.deadline = born + self._flags.get("time_limit", math.inf)

        self.console = Console(silent=self.ranks.rank > 0)
        out_dir = Path(self._flags.get("out_dir", Config.out_dir))
        self.folder = RunFolder(out_dir, name, self.console.warn)
        # A folder that holds a run is entered now, as its records have a say in the settings. Any
        # other folder is entered by `admit`, once the settings have been accepted.
        self._had_run = self.ranks.on_rank_0(self.folder.has_run)
        if self._had_run:
            self.folder.enter(self.ranks, self._timeout)

    def admit(self, newest: Checkpoint | None) -> tuple[Plan, Checkpoint | None]:
        """Decide the settings, and refuse any that would make this another run than that of its
        `newest` checkpoint. Also returns the checkpoint of --init-from or --branch-from, if the run
        has to start from that."""
        folder = self.folder
        self._start = admission.admit(self._flags, folder, newest, self.ranks, self._parent_lock)
        self.cfg = self._start.plan.cfg
        if not self._had_run:
            folder.enter(self.ranks, self._timeout)
            if self.ranks.on_rank_0(folder.has_run):
                raise UsageError(f"another job has just begun a run in {folder.name}: run again")
        self.pruner = pruning.Pruner(folder, self.cfg.keep_last)
        # torchrun signals a rank's children too, and a compiler that died of it would fail the run
        # before its save. They inherit this mask; the watchdog gets the signal.
        support.hold_signals(self.cfg.compile)
        return self._start.plan, self._start.parent

    def begin(self, state: TrainState, n_held: int, plain_paths: list[str]) -> None:
        """Record the launch, open the logs and print the opening lines. This rank holds `n_held`
        parameters, and `plain_paths` are the methods whose fast path was not taken."""
        ranks, start = self.ranks, self._start
        self._parent_lock.close()
        # A launch of a run that has finished, and has no steps left, changes none of its records.
        is_idle = start.finished_at == state.step >= self.cfg.steps
        if is_idle:
            ranks.on_rank_0(lambda: status.note_refusal(self.folder, None))
            self.is_evaluated = True
        else:
            on_rank_0(ranks, lambda: self._record(state.step))
            self._state = state
            self.is_evaluated = ranks.on_rank_0(lambda: self._open_logs(state.step))
        self.if_out_of_memory = too_small(self.cfg, start.plan.shape)
        self.watchdog.is_training = True
        if ranks.size > 1:
            self.watchdog.timeout = self.cfg.timeout

        most_held = ranks.together(lambda: n_held, max)
        if ranks.rank == 0:
            lines = [
                *opening.of_the_run(start, state, ranks.size, most_held),
                *opening.of_the_device(self.cfg, self._flags, plain_paths),
                *opening.of_the_settings(start, self._flags, is_idle),
                *opening.of_the_code(start, self._sources),
            ]
            self.console.say("\n".join(lines))

    def _record(self, step: int) -> None:
        """On rank 0: add this launch's line to launches.jsonl. With that it is accepted."""
        start, folder = self._start, self.folder
        folder.check_is_ours()
        if start.newest and start.last:
            pruning.before_resume(folder, start.newest, start.last["settings"], self.cfg)
        line = launches.new_line(start.about, start.parent)
        line |= {"command": self._argv, "step": step, "ranks": self.ranks.size}
        line |= {"launch": folder.launch, "sources": self._sources}
        content = launches.with_line(folder.path, start.last, line)
        os.close(folder.write_for_good(launches.NAME, content))

    def _open_logs(self, step: int) -> bool:
        """On rank 0: report the run as running, and open its logs. Returns whether the logs already
        have the evaluation of this step."""
        status.report(self.folder, "running", step)
        self._history = History(self.folder, step if self._start.newest else None, self.cfg)
        return self._history.has_evaluation

    def log(self, line: Json, losses: dict[str, float] | None = None) -> None:
        """One step's metrics, with each source's validation loss if it was evaluated."""
        self.is_evaluated = losses is not None
        if losses:
            line = line | metrics.of_evaluation(losses, self._start.plan.data)
        if self._history is None or line.keys() == {"step"}:
            return
        if not self.folder.is_ours():
            self._emergency.declare("its folder is gone")  # the save will say so
            return
        self._history.add(line)
        self.console.progress(line, self.cfg)
        if line["step"] % self.cfg.log_every == 0:
            status.report(self.folder, "running", line["step"])

    def prepare_save(self, step: int) -> tuple[Manifest, dict[str, bytes]]:
        """Sync the logs, so that no checkpoint is ahead of them. Returns what the manifest says of
        the run, and the small files to keep beside it."""
        if self._history:
            self._history.sync()
        self.watchdog.is_saving = self._emergency.reason is not None
        files = self._start.plan.data.tokenizer.files | {"model.py": SOURCE}
        if self.cfg.keep_every and step % self.cfg.keep_every == 0:
            files["keep.milestone"] = b""
        return self._start.about, files

    def end(self, step: int, digest: str | None) -> int:
        """After the last save: say how the launch has ended. Returns the exit code."""
        cfg, ranks = self.cfg, self.ranks
        stops = ranks.together(self._my_stop)
        is_finished = step >= cfg.steps and self.is_evaluated
        is_done = is_finished or (cfg.stop_after is not None and step >= cfg.stop_after)
        # In an elastic job that loses a node, torchrun starts the other nodes' ranks again.
        restart = not is_done and ending.should_restart(stops)
        if is_finished:
            state, reason = "finished", None
            self.console.say(f"finished; saved {self.folder.name}/checkpoints/step_{step:08d}")
        else:
            state = "stopped"
            reason = next((stop.reason for stop in stops if stop.reason), "--stop-after")
            what_next = "the others go on" if restart else "run again to go on"
            self.console.say(f"stopped by {reason}, and saved at step {step}; {what_next}")
        if digest:
            self.console.say(f"digest {digest}")
        if self._history:  # only on rank 0, and not if the run had finished before this launch
            status.report(self.folder, state, step, reason=reason, digest=digest)
        # Wait until rank 0 has written that: once a rank exits with a code, torchrun ends the rest.
        ranks.together(lambda: None)
        # Ask for this rank's stop again, as a signal may have come since.
        return ending.RESTART if restart else ending.exit_code([*stops, self._my_stop()])

    def _my_stop(self) -> ending.Stop:
        is_orphan = self.watchdog.check_launcher()  # every rank of a dead one has to say so
        launcher = rendezvous.launcher_name(self.folder.launch)
        return ending.Stop(launcher, self._emergency.reason, self._emergency.received, is_orphan)

    def fail(self, error: Exception) -> None:
        """Record the failure. A rank that failed only because it lost a peer waits before it exits,
        so that torchrun blames the peer."""
        self.watchdog.timeout = math.inf
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        has_lost_a_peer = not isinstance(error, RunError) and waits_for_a_peer(frames[-1])
        if has_lost_a_peer:
            error.args = (f"{why_late(frames)}, or a peer has ended: {error}",)
        self._report_failure(f"{type(error).__name__}: {error}")
        if has_lost_a_peer:
            time.sleep(2.5)  # torchrun blames the earliest failure, in whole seconds

    def _report_failure(self, cause: str) -> None:
        """Write the cause to status.json: as a failure of the run if this launch was accepted, and
        otherwise only as a refusal of the launch."""
        if self._state:
            status.report(
                self.folder, "failed", self._state.step, rank=self.ranks.rank, error=cause
            )
        elif self.folder.lock:
            status.note_refusal(self.folder, cause)
