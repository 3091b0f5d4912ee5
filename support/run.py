"""One launch of a run: its folder, its logs, and what is due when."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

import checkpoint
import parallel
from checkpoint import CheckpointError, Emergency
from support import hardware, keeping, resume, startup
from support.cautions import cautions
from support.console import Console, describe_run
from support.errors import RunError, UsageError, one_line_errors, user_errors
from support.flags import dashed, parse_flags
from support.history import History, last_line
from support.optimizers import learning_rate
from support.plan import Plan, prepare
from support.speed import measure
from support.status import Status
from support.watchdog import Watchdog

_MAX_SKIPS = 3  # steps in a row with a non-finite gradient that fail the run


@contextlib.contextmanager
def launch(argv: Sequence[str]) -> Iterator["Run"]:
    """Start this rank. If it fails, tell status.json and torchrun's error file why."""
    born, emergency, status = time.monotonic(), Emergency(), Status()
    emergency.listen(startup.wanted_signals())
    watchdog = Watchdog(emergency, status)
    startup.release_signals()
    try:
        with one_line_errors():
            with user_errors():
                given = parse_flags(argv)
                plan = prepare(given, int(os.environ.get("WORLD_SIZE", 1)))
            if plan.cfg.time_limit is not None:
                emergency.deadline = born + plan.cfg.time_limit
            yield Run(plan, given, emergency, status, watchdog)
    except Exception as error:
        watchdog.failing = True
        rank, cause = int(os.environ.get("RANK", 0)), f"{type(error).__name__}: {error}"
        status.report("failed", watchdog.step(), rank=rank, error=cause)
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            # We only lost a peer. torchrun blames the earliest failure, in whole seconds.
            time.sleep(2.5)
        get_error_handler().record_exception(error)
        raise


class Run:
    """Every rank has one, and makes the same calls. Only rank 0 writes logs."""

    trainer: Any  # train.Trainer, from `begin`

    def __init__(
        self,
        plan: Plan,
        given: dict[str, Any],
        emergency: Emergency,
        status: Status,
        watchdog: Watchdog,
    ) -> None:
        cfg = plan.cfg
        self.plan, self.cfg, self._given = plan, cfg, given
        self.emergency, self._status, self._watchdog = emergency, status, watchdog
        self.last_step = cfg.steps if cfg.stop_after is None else min(cfg.steps, cfg.stop_after)
        self._evaluation_owed = False

        watchdog.timeout, watchdog.joining_since = cfg.timeout, time.monotonic()
        status.launch = parallel.connect(timedelta(seconds=cfg.timeout))
        watchdog.joining_since = None
        self.saver = checkpoint.Checkpointer(
            cfg.out_dir, dist.group.WORLD, cfg.keep_last, status.launch
        )
        self._leader = self.saver.rank == 0
        self._console = Console(silent=not self._leader)
        self.saver.lock(self._console.warn)
        self.mesh = hardware.start_mesh(cfg)
        watchdog.enforce_timeout = hardware.uses_nccl(cfg) and self.saver.world > 1

        self._history: History | None = None
        self._origin: dict[str, Any] = {}
        self._last_save = self._last_look = time.monotonic()
        self._was_moved = False
        self._seconds = math.inf  # that the last step took

    # --- Beginning and ending --------------------------------------------------------------------

    def begin(self, trainer: Any) -> bool:
        """Resume or initialize. False if there is nothing to do. Nothing in the folder changes
        until every check has passed."""
        self.trainer, cfg, saver, console = trainer, self.cfg, self.saver, self._console
        self._watchdog.step = lambda: trainer.state.step
        self._watchdog.heartbeats = lambda: trainer.tally.rounds
        resumed, continued = self._restore()
        step = trainer.state.step
        stored = [shard.stored()[0] for shard in parallel.shards_of(trainer.model)]
        held = saver.together(lambda: sum(map(len, stored)))
        console.say(describe_run(self.plan, held))
        for caution in cautions(cfg, self._given, saver.world):
            console.warn(caution)

        if not resumed and saver.on_rank_0(self._has_foreign_metrics):
            raise UsageError(
                f"{cfg.out_dir} has a metrics.jsonl that no nanoshard run wrote: move it away, or "
                "use a new --out-dir"
            )
        # An evaluation is owed before the first step, or if a stop cut the last one short.
        if resumed:
            line = saver.on_rank_0(lambda: last_line(saver.folder, step))
            self._evaluation_owed = self.evaluation_is_due() and "val_loss" not in line
        elif self.evaluation_is_due():
            self._evaluation_owed = True
            trainer.state.consumed_valid_samples += 0 if continued else trainer.n_val
        saver.tidy()
        self._status.folder = saver.folder
        finished = resumed and step >= cfg.steps and not self._evaluation_owed
        if continued:
            self._say_what_changes(continued, resumed, finished)
        if finished:
            if self._leader and self._status.read().get("state") != "finished":
                self._status.report("finished", step)
            return False

        if resumed and continued:
            old, given = resume.old_config(continued), "keep_last" in self._given
            saver.on_rank_0(lambda: keeping.mark_existing(saver.folder, cfg, old, given))
        if self._leader:
            if not resumed and self._status.read():
                console.warn(f"the last launch left no checkpoint; starting again from step {step}")
            self._status.report("running", step)
            self._history = History(saver.folder, step if resumed else None, cfg)
        return True

    def _restore(self) -> tuple[bool, resume.Manifest | None]:
        """Whether the folder had a checkpoint, and the manifest of the one that this launch
        continues: that one, or --branch-from's."""
        cfg, trainer = self.cfg, self.trainer
        if found := self.saver.find(self._console.warn):
            path, manifest, _ = found
            resume.check_origin(cfg, manifest, branching=False)
            resume.check_same_run(self.plan, path, manifest, branching=False)
            trainer.resume(*found)
            self._origin = resume.origin_of(manifest)
            return True, manifest
        with resume.source(cfg, self.saver) as source:
            if source and cfg.branch_from:
                resume.check_origin(cfg, source[1], branching=True)
                resume.check_same_run(self.plan, *source, branching=True)
            trainer.initialize(source)
        self._origin = resume.new_origin(cfg, source)
        return False, source[1] if source and cfg.branch_from else None

    def _has_foreign_metrics(self) -> bool:
        """A launch writes status.json before its first line."""
        metrics, status = self.saver.folder / "metrics.jsonl", Status()
        status.folder = self.saver.folder
        return metrics.exists() and metrics.stat().st_size > 0 and "launch" not in status.read()

    def _say_what_changes(self, manifest: resume.Manifest, resumed: bool, finished: bool) -> None:
        cfg, step, say = self.cfg, self.trainer.state.step, self._console.say
        changes = resume.changed_settings(cfg, manifest)
        if finished:
            say(f"already finished at step {step}; raise --steps to go on")
            if changes:
                say("these settings differ from that run's, and have had no effect:")
        elif resumed:
            say(f"resumed from step {step}")
        else:
            say(f"branched from {cfg.branch_from} at step {step}")
        for name, (old, new) in changes.items():
            idle = ", which only a new run uses" if name == "init_std" else ""
            say(f"changed {dashed(name)} {_shown(old)} -> {_shown(new)}{idle}")
        if 0 < step < cfg.steps:
            before = learning_rate(resume.old_config(manifest), step)
            after = learning_rate(cfg, step)
            if not math.isclose(before, after, rel_tol=0.01):
                self._console.warn(f"the learning rate jumps from {before:.3g} to {after:.3g}")

    def end(self) -> None:
        """After the last save."""
        step, reasons = self.trainer.state.step, self.saver.together(lambda: self.emergency.reason)
        reason = next(filter(None, reasons), "--stop-after")
        if self._leader and step >= self.cfg.steps and not self._evaluation_owed:
            self._status.report("finished", step)
            self._console.say(f"finished; saved {checkpoint.latest(self._where())}")
        elif self._leader:
            self._status.report("stopped", step, reason=reason)
            advice = "without it " if reason == "--stop-after" else ""
            self._console.say(f"saved at step {step} ({reason}); run again {advice}to go on")

    # --- Between two steps -----------------------------------------------------------------------

    def catch_up(self) -> bool:
        """Do the evaluation that is owed before the first step, if any. True if we are to stop."""
        stop = any(self.saver.together(self.emergency.is_declared))
        if self._evaluation_owed:
            loss = self.trainer.evaluate(give_up=self.emergency.is_declared)
            metrics = {"step": self.trainer.state.step, "val_loss": loss}
            self.log(metrics)
            self.fail_if_diverged(metrics)
        return stop or self._evaluation_owed

    def ballots(self) -> list[bool]:
        """This rank's answers to: shall we stop, and shall we save by the clock?"""
        minutes = (time.monotonic() - self._last_save) / 60
        return [self.emergency.is_declared(), 0 < self.cfg.save_minutes <= minutes]

    @contextlib.contextmanager
    def stopwatch(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - began

    def evaluation_is_due(self) -> bool:
        cfg, step = self.cfg, self.trainer.state.step
        if step == 0:  # worth knowing of a model that has been trained before
            return cfg.steps == 0 or cfg.init_from is not None
        return step == cfg.steps or (cfg.eval_every > 0 and step % cfg.eval_every == 0)

    def log(self, metrics: dict[str, Any]) -> None:
        """Record a step. A `val_loss` of None is an evaluation that was cut short."""
        if metrics.get("val_loss") is None:
            metrics.pop("val_loss", None)
        self._evaluation_owed = self.evaluation_is_due() and "val_loss" not in metrics
        if self._history and len(metrics) > 1:
            if "loss" in metrics:
                metrics |= measure(self.plan, self.mesh, self._seconds)
            self._history.add(metrics)
            self._console.progress(metrics, self.cfg)
            self._look_at_folder()
            if metrics["step"] % self.cfg.log_every == 0:
                self._status.report("running", metrics["step"])

    def fail_if_diverged(self, metrics: dict[str, Any]) -> None:
        if "skipped" in metrics and self.trainer.skips >= _MAX_SKIPS:
            symptom = f"the gradient was not finite {self.trainer.skips} steps in a row"
        elif not math.isfinite(metrics.get("val_loss", 0.0)):
            symptom = "the validation loss is not finite"
        else:
            return
        self.poll_save(wait=True)
        raise RunError(f"{symptom} at step {metrics['step']}: lower --lr")

    def save_is_due(self, minutes_are_up: bool) -> bool:
        """While gradients are not finite, periodic saves wait: they would push out good ones."""
        cfg, step = self.cfg, self.trainer.state.step
        periodic = minutes_are_up or (cfg.save_every > 0 and step % cfg.save_every == 0)
        return keeping.is_milestone(cfg, step) or (periodic and not self.trainer.skips)

    def poll_save(self, wait: bool = False) -> None:
        try:
            self.saver.poll(wait)
        except CheckpointError as error:
            self._console.warn(f"a save failed, and the next will try again: {error}")

    def records(self) -> tuple[dict[str, Any], dict[str, bytes], Callable[[], None]]:
        """For a save that begins now: the manifest's entries, the small files beside it, and what
        to do before the commit, so that a checkpoint is never ahead of the logs."""
        self.saver.on_rank_0(self._check_folder)
        self._last_save, trainer = time.monotonic(), self.trainer
        self._watchdog.saving = self.emergency.reason is not None
        info = resume.describe(self.plan) | {"origin": self._origin}
        info |= {"updates": trainer.optimizer.updates, "skips_in_a_row": trainer.skips}
        files = self.plan.data.tokenizer.files | keeping.marks(self.cfg, trainer.state.step)
        return info, files, self._history.sync if self._history else lambda: None

    # --- When the ground moves -------------------------------------------------------------------

    def _holds_lock(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):
            ours = os.fstat(self.saver.lock_file.fileno())
            return os.path.samestat(ours, os.stat(folder / ".lock"))
        return False

    def _where(self) -> Path:
        """The folder's present name."""
        moved = not self._holds_lock(self.saver.out_dir)
        return self.saver.folder.resolve() if moved else self.saver.out_dir

    def _look_at_folder(self) -> None:
        if time.monotonic() < self._last_look + 1:
            return
        self._last_look = time.monotonic()
        if not self._holds_lock(self.saver.folder):
            self.emergency.declare("its folder is gone")  # the save will fail, and say why
        elif not self._was_moved and self._where() != self.saver.out_dir:
            self._was_moved = True
            self._console.warn(f"{self.cfg.out_dir} was moved; the run goes on in {self._where()}")

    def _check_folder(self) -> None:
        if not self._holds_lock(self.saver.folder):
            raise CheckpointError(
                f"{self.cfg.out_dir} or its .lock was deleted or replaced while the run was in it, "
                f"so step {self.trainer.state.step} cannot be saved: run again to go on from "
                "whatever checkpoint is left"
            )


def _shown(value: Any) -> str:
    return "(none)" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
