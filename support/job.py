"""One launch of a run, and its watchdog. train.py decides what happens when, and tells this."""

import contextlib
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import support
from checkpoint import Box, Checkpointer, Emergency, Manifest, TrainState
from support import bitwise, config, edit_checks, hardware, logs, rendezvous, run_folder, same_run
from support.console import Console, opening_lines, what_goes_on
from support.errors import RunError
from support.flags import parse_flags
from support.manifests import new_origin, origin_of
from support.probe import SOURCE, check_code, is_same_source
from support.settings import resolve
from support.watchdog import Watchdog, _lateness


@contextlib.contextmanager
def launch(argv: Sequence[str], emergency: Emergency) -> Iterator["Job"]:
    """Start this rank. If it fails, tell status.json why."""
    born, watchdog = time.monotonic(), Watchdog(emergency)
    try:
        with support.errors.one_line_errors():
            job = Job(argv, watchdog)
            # torchrun signals a rank's children too, and a compiler that died of it would fail the
            # run before its save. They inherit this mask; the watchdog gets the signal.
            support.hold_signals(job.cfg.compile)
            emergency.deadline = born + job.given.get("time_limit", math.inf)
            yield job
    except Exception as error:
        watchdog.timeout = math.inf
        if lost_peer := not isinstance(error, RunError) and "gloo" in str(error).lower():
            error.args = (f"{_lateness(traceback.format_exc())}, or a peer has ended: {error}",)
        watchdog.folder.report_failure(watchdog.state.step, f"{type(error).__name__}: {error}")
        time.sleep(2.5 if lost_peer else 0)  # torchrun blames the earliest failure, in seconds
        raise


class Job:
    """Every rank has one, and makes the same calls. Only rank 0 writes logs. A `trainer` is a
    `train.Trainer`: nothing in support/ imports train.py."""

    def __init__(self, argv: Sequence[str], watchdog: "Watchdog") -> None:
        """Before anything is written, the ranks prove that they are one job. They join first, so
        that one which is refused does not leave the others waiting."""
        self._watchdog, folder, timeout = watchdog, watchdog.folder, config.Config.timeout
        with contextlib.suppress(RunError, OSError):
            timeout = parse_flags(argv).get("timeout", timeout)
        folder.launch, ranks, writers = rendezvous.connect(timeout)
        self.ranks, self._folder, self._console = ranks, folder, Console(ranks.rank > 0)
        given = support.errors.on_every_rank(ranks, lambda: parse_flags(argv))
        folder.path, folder.warn = Path(given.get("out_dir", "out")), self._console.warn

        # A folder that holds a run has a say in the settings. Another is made only for good ones.
        if has_run := ranks.on_rank_0(folder.has_run):
            given = config.override(folder.enter(ranks, timeout), given)
        plan = support.errors.on_every_rank(ranks, lambda: resolve(given, ranks.size, has_run))
        self.given, self.plan, (self.cfg, self.shape, self.data) = given, plan, plan
        self._record = same_run.agree_on(plan, ranks)
        if not has_run:
            folder.enter(ranks, timeout)

        self.saver = Checkpointer(folder.name, writers, folder.launch, folder.warn)
        self.mesh = hardware.start_mesh(self.cfg)
        self._old: Manifest = {}  # of the checkpoint that is resumed or branched from
        self._notes, self._source = list[str](), dict[str, str]()  # for the console and status.json
        self._history: Any = None
        self._resumed: Any = None  # the path of the checkpoint that is resumed

    def check_is_same_run(self, path: Path, manifest: Manifest, state: TrainState) -> None:
        """Refuse the folder's newest checkpoint if it is of another run, or of other code."""
        status = self.ranks.on_rank_0(self._folder.read)
        self._finished = state.step if state.step >= manifest["config"]["steps"] else -1
        self._finished = status["step"] if status.get("state") == "finished" else self._finished
        same_run.check_same_run(path, manifest, self._record, {}, self._finished)
        check_code(path, manifest)
        if not is_same_source(path, manifest):
            self._notes.append(f"changed model.py, from {path / 'model.py'}")
        self._resumed, self._old = path, manifest
        self._record["origin"] = origin_of(manifest)

    def start_from_other_run(self, trainer: Any) -> None:
        """Load the checkpoint of --init-from or --branch-from. A flag that names a live run means a
        later step each time, so a launch that starts again takes what the earlier one took."""
        cfg, named = self.cfg, os.path.realpath(self.cfg.branch_from or self.cfg.init_from or "")
        earlier = self.ranks.on_rank_0(self._folder.read).get("source", {})

        def check(path: Path, manifest: Manifest) -> None:
            if cfg.branch_from:  # other settings need steps to act on, as in a finished run
                self._old, step = manifest, manifest["state"]["step"]
                same_run.check_same_run(path, manifest, self._record, self.given, step)
            self._source = {"named": named, "checkpoint": os.path.realpath(path)}
            self._record["origin"] = new_origin(cfg, manifest)

        wanted = earlier["checkpoint"] if earlier.get("named") == named else named
        self._notes = same_run.start_from(trainer, wanted, check)

    def has_logged_evaluation(self, step: int) -> bool:
        line = self.ranks.on_rank_0(lambda: logs.take_back(self._folder.path, step)[1])
        return bool(self._resumed) and b'"val_loss"' in line

    def already_finished(self, trainer: Any) -> int:
        """In place of `begin`, where there is nothing to do. Returns the exit code."""
        self._open(trainer, "already finished; raise --steps to go on")
        status = self._folder.read(unsure=OSError)
        self._folder.is_open = status.get("state") != "finished" or "refused" in status
        return self.end(trainer, is_complete=True)

    def begin(self, trainer: Any) -> None:
        """Print the opening lines and open the logs."""
        cfg, folder, step = self.cfg, self._folder, trainer.state.step
        self._open(trainer, f"{'resumed' if self._resumed else 'branched'} from step {step}")
        own = {k: x for k, x in self.given.items() if k not in config.OF_A_LAUNCH or "_from" in k}

        def open_logs() -> None:
            if self._resumed and step == self._finished:
                (self._resumed / "keep.finished").touch()
            flags, saved = (None, True) if self._resumed else (own, None)
            folder.report("running", step, flags=flags, saved=saved, source=self._source or None)
            self._history = logs.History(folder, step if self._resumed else None, cfg)

        self.ranks.on_rank_0(open_logs)
        self.saver.out_dir, self.saver.before_commit = folder.path, folder.check_lock
        self.saver.after_commit = lambda: folder.prune(cfg, trainer.state.step)
        trainer.pipeline.observers.append(self._watchdog.observe)

    def _open(self, trainer: Any, going_on: str) -> None:
        folder, damaged, state = self._folder, self.saver.damaged, trainer.state
        support.errors.on_every_rank(self.ranks, lambda: folder.open(bool(self._resumed), damaged))
        self._watchdog.state, self._model, self._first_step = state, trainer.model, state.step + 1
        self._watchdog.timeout = self.cfg.timeout if self.ranks.size > 1 else math.inf
        lines = [*opening_lines(self.plan, trainer, self.given), *self._notes]
        more = self._old and [going_on, *what_goes_on(self._old, self._record, self.given)]
        self._console.say("\n".join([*lines, *more]))

    def end(self, trainer: Any, is_complete: bool) -> int:
        """After the last save. Returns the exit code."""
        step, ranks, folder = trainer.state.step, self.ranks, self._folder
        self._watchdog.check_launcher()  # all ranks of a dead one have to say so
        reasons = ranks.together(lambda: self._watchdog.emergency.reason)
        digest = bitwise.digest(trainer.boxes(once=True), ranks) if self.cfg.bitwise else None
        restart = not is_complete and should_restart(reasons, folder.launchers)
        state, reason, text = "finished", None, f"saved {folder.name}/checkpoints/step_{step:08d}"
        if step < self.cfg.steps or not is_complete:
            state, reason = "stopped", next(filter(None, reasons), "--stop-after")
            text = "the others go on" if restart else "run again to go on"
        ranks.on_rank_0(lambda: folder.report(state, step, reason=reason, digest=digest))
        text = f"{state}{f' by {reason}, and saved at step {step}' * bool(reason)}; {text}"
        self._console.say(text + f"\ndigest {digest}" * bool(digest))
        ranks.together(lambda: None)  # once a rank has failed, torchrun ends the others
        return 75 if restart else 0  # EX_TEMPFAIL: torchrun restarts only workers that have failed

    def fail_as_diverged(self, skips: int = 0) -> NoReturn:
        """The save under way is finished first. This state is not worth saving."""
        self.saver.wait()
        what = f"{skips} gradients in a row" if skips else "the validation losses"
        raise RunError(f"{what} are not finite at step {self._watchdog.state.step}: lower --lr")

    def log(self, metrics: dict[str, Any], losses: dict[str, float] | None = None) -> None:
        """One step's line, with each source's validation loss if it was evaluated."""
        if losses:  # their mean is by the sources' shares
            shares = {c.name: c.share for c in self.data.corpora if c.name in losses and c.share}
            mean = sum(float(shares[name] / sum(shares.values())) * losses[name] for name in shares)
            metrics |= {"val_loss": mean} | {f"val_loss/{x}": losses[x] for x in losses if x}
        if self._history and metrics.keys() - {"step"} and not self._folder.is_superseded():
            self._history.add(metrics)
            self._console.progress(metrics, self.cfg)
            if not self._folder.is_locked():
                self._watchdog.emergency.declare("its folder is gone")  # the save will say so
            if metrics["step"] % self.cfg.log_every == 0:
                self._folder.report("running", metrics["step"])
        # As well as before each save, which may be far off. Not while an error is on its way.
        if metrics["step"] == self._first_step and sys.exception() is None:
            edit_checks.check_replicas_agree(self._model, self.ranks)

    def checkpoint_of(self, trainer: Any) -> tuple[list[Box], Manifest, dict[str, bytes]]:
        """For a save that begins now: my boxes, the manifest's account of the run, and the small
        files to keep beside it."""
        boxes, step, every = trainer.boxes(once=True), trainer.state.step, self.cfg.keep_every
        self.saver.wait()
        self.ranks.on_rank_0(lambda: self._history.sync())
        edit_checks.check_replicas_agree(trainer.model, self.ranks)
        self._watchdog.saving = self._watchdog.emergency.reason is not None
        files = self.data.tokenizer.files | {"model.py": SOURCE}
        files |= {"keep.milestone": b""} if every and step % every == 0 else {}
        about = {"updates": trainer.optimizer.updates, "stage": trainer.loader.order.stage}
        return boxes, self._record | about | {"skips_in_a_row": trainer.skips}, files


def should_restart(reasons: list[str | None], launchers: list[str]) -> bool:
    """Given each rank's reason to stop: whether some nodes are going, and the rest should go on. A
    scheduler takes a node away by these three, while SIGINT and SIGUSR1 stop the whole job."""
    going = "SIGTERM", "SIGHUP", "the launcher died"
    staying = {its for its, reason in zip(launchers, reasons, strict=True) if reason not in going}
    is_undisturbed = not any(x for its, x in zip(launchers, reasons, strict=True) if its in staying)
    return run_folder.may_restart() and 0 < len(staying) < len({*launchers}) and is_undisturbed
