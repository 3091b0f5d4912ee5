"""One launch of a run: its flags, its ranks, its folder and its logs. train.py decides what
happens when, and tells this."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

import checkpoint
from checkpoint import Box, CheckpointError, Emergency, Manifest, Ranks, TrainState
from support.config.flags import Config, dashed, parse_flags
from support.config.resolve import Plan, resolve
from support.config.warnings import repeated_paths, repeated_sources, warnings_for
from support.errors import RunError, UsageError, one_line_errors, user_errors
from support.optimizers import learning_rate
from support.runtime import bitwise, devices, elastic, joining, manifests, run_folder, signals
from support.runtime.console import Console, bad_gradient, describe_run
from support.runtime.edit_checks import check_buffers_agree
from support.runtime.log_files import History, last_line
from support.runtime.metrics import measure
from support.runtime.run_folder import LockedFolder, Status
from support.runtime.watchdog import Watchdog

_Trainer = Any  # train.Trainer; nothing in support/ imports train.py


@contextlib.contextmanager
def launch(argv: Sequence[str], emergency: Emergency) -> Iterator[Job]:
    """Start this rank. If it fails, tell status.json why."""
    born, status = time.monotonic(), Status()
    watchdog = Watchdog(emergency, status)
    signals.release_signals()
    given: dict[str, Any] = {}
    job, rank = None, int(os.environ.get("RANK", 0))
    try:
        with one_line_errors():
            with user_errors():
                given = parse_flags(argv)
                run_folder.check_is_no_checkpoint(given.get("out_dir", Config.out_dir))
                recorded = manifests.bitwise_conditions(given)
                if recorded:  # what the user leaves open stays as it was
                    kept = {name: recorded[name] for name in bitwise.FLAGS}
                    given = {"bitwise": True} | kept | given
                plan = resolve(given, int(os.environ.get("WORLD_SIZE", 1)), resuming=True)
            if plan.cfg.compile:
                # torchrun signals a rank's children too, and a compiler that died of it would fail
                # the run before its save. They inherit this mask; the watchdog gets the signal.
                signals.hold_signals()
            if plan.cfg.time_limit is not None:
                emergency.deadline = born + plan.cfg.time_limit
            job = Job(plan, given, emergency, status, watchdog, recorded.get("threads"))
            job.warnings += repeated_paths(argv)
            yield job
    except Exception as error:
        watchdog.failing = True
        lost_peer = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if lost_peer and not isinstance(error, RunError | CheckpointError):
            error.args = (f"a peer of rank {rank} did not answer, or has ended: {error}",)
        cause = f"{type(error).__name__}: {error}"
        status.report("failed", watchdog.state.step, rank=rank, error=cause)
        if status.folder is None and rank == 0 and given:  # nothing has begun
            folder = Path(given.get("out_dir", Config.out_dir))
            run_folder.note_refusal(folder, cause, lock_is_ours=job is not None)
        if lost_peer:  # torchrun blames the earliest failure, in whole seconds
            time.sleep(2.5)
        raise


class Job:
    """Every rank has one, and makes the same calls. Only rank 0 writes logs."""

    def __init__(
        self,
        plan: Plan,
        given: dict[str, Any],
        emergency: Emergency,
        status: Status,
        watchdog: Watchdog,
        threads: int | None,
    ) -> None:
        self.plan, (self.cfg, self.shape, self.data) = plan, plan
        self._given, self._emergency, self._status, self._watchdog = (
            given,
            emergency,
            status,
            watchdog,
        )
        cfg, timeout = plan.cfg, timedelta(seconds=plan.cfg.timeout)

        watchdog.timeout, watchdog.joining_since = cfg.timeout, time.monotonic()
        status.launch = joining.connect(timeout)
        writers = Ranks(dist.new_group(None, timeout, "gloo") if dist.is_initialized() else None)
        watchdog.joining_since = None
        self.ranks = ranks = Ranks(dist.group.WORLD)
        self._console = Console(silent=ranks.rank > 0)
        warn, out_dir = self._console.warn_once, Path(cfg.out_dir)
        self._folder = LockedFolder(out_dir, ranks, emergency, warn, status.launch)
        self.saver = checkpoint.Checkpointer(out_dir, writers, status.launch, warn)
        self.mesh = devices.start_mesh(cfg, threads)
        watchdog.enforce_timeout = devices.uses_nccl(cfg) and ranks.size > 1

        self.warnings = list(warnings_for(cfg, given, ranks.size))  # for the opening lines
        self._resumed = False
        self._fresh: list[str] = []  # the model's tensors that its checkpoint lacks
        self._continued: Manifest | None = None  # of the checkpoint resumed or branched from
        self._origin: dict[str, Any] = {}
        self._history: History | None = None

    # --- Beginning and ending --------------------------------------------------------------------

    def check_is_same_run(self, path: Path, manifest: Manifest, _: TrainState) -> None:
        """Refuse the folder's newest checkpoint if it is of another run."""
        manifests.check_origin(self.cfg, manifest, branching=False)
        manifests.check_same_run(self.plan, path, manifest, branching=False)
        self._resumed, self._continued = True, manifest
        self._origin = manifests.origin_of(manifest)
        self._fresh = manifests.check_tensors(path, manifest, self.shape, self.cfg.seq_len)

    def start_from_other_run(self, trainer: _Trainer) -> None:
        """Load the checkpoint of --init-from or --branch-from."""
        cfg = self.cfg
        earlier = self.ranks.on_rank_0(lambda: run_folder.read_status(self._folder.path))
        with manifests.source(cfg, self.ranks, earlier.get("source", {})) as source:
            assert source
            if cfg.branch_from:
                manifests.check_origin(cfg, source[1], branching=True)
                manifests.check_same_run(self.plan, *source, branching=True, given=self._given)
                self._continued = source[1]
            named = os.path.realpath(cfg.branch_from or cfg.init_from or "")
            self._status.source = {"named": named, "checkpoint": os.path.realpath(source[0])}
            may_add = not cfg.branch_from
            self._fresh = manifests.check_tensors(*source, self.shape, cfg.seq_len, may_add)
            self._origin = manifests.new_origin(cfg, source)
            manifests.initialize(trainer, source)

    def has_logged_evaluation(self, step: int) -> bool:
        line = functools.partial(last_line, self._folder.path, step)
        return self._resumed and "val_loss" in self.ranks.on_rank_0(line)

    def already_finished(self, trainer: _Trainer) -> int:
        """In place of `begin`, where there is nothing to do. Returns the exit code."""
        self._open(trainer, finished=True)
        status = self._status.read()
        more = {"digest": status["digest"]} if "digest" in status else {}
        if self.ranks.rank == 0 and (status.get("state") != "finished" or "refused" in status):
            self._status.report("finished", self._state.step, **more)
        if more:
            self._console.say(f"digest {more['digest']}")
        return 0

    def begin(self, trainer: _Trainer) -> None:
        """Print the opening lines and open the logs."""
        cfg, folder, warn = self.cfg, self._folder.path, self._console.warn_once
        self._open(trainer, finished=False)
        if self._resumed and self._continued:
            old, given = manifests.old_config(self._continued), "keep_last" in self._given
            self.ranks.on_rank_0(lambda: run_folder.mark_existing(folder, cfg, old, given, warn))
        self.ranks.on_rank_0(self._open_logs)
        self.saver.out_dir = folder
        if self._history:  # so that a checkpoint is never ahead of the logs
            self.saver.before_commit = self._history.sync
        self.saver.after_commit = lambda: run_folder.prune(folder, cfg.keep_last, warn)
        trainer.pipeline.observers.append(self._watchdog.observe)

    def _open(self, trainer: _Trainer, finished: bool) -> None:
        """Nothing in the folder changes until every check has passed."""
        cfg, ranks, console, continued = self.cfg, self.ranks, self._console, self._continued
        state = self._state = self._watchdog.state = trainer.state
        self._model, self._first_step = trainer.model, state.step + 1
        shares = trainer.data_parallel.shares
        sizes = (len(s.weights) if cfg.shard_weights else s.shard.param.numel() for s in shares)
        held = ranks.together(lambda: sum(sizes))
        order, left = trainer.loader.order, max(0, cfg.steps - state.step)
        samples = state.consumed_train_samples + left * cfg.global_batch_size
        epochs = [float(order.epochs(n, samples)) for n in range(len(self.data.corpora))]
        console.say(describe_run(self.plan, held, epochs))
        self.warnings += repeated_sources(self.data, epochs)
        if self._fresh:
            console.say(
                f"new     not in the checkpoint, so they start fresh: {_listed(self._fresh)}"
            )
        for warning in self.warnings:
            console.warn(warning)
        if cfg.bitwise:
            each = ranks.together(lambda: bitwise.conditions(cfg))
            for warning in bitwise.differences(continued and continued.get("bitwise"), each):
                console.warn(warning)

        if not self._resumed and ranks.on_rank_0(self._has_foreign_metrics):
            raise UsageError(
                f"{cfg.out_dir} has a metrics.jsonl that no nanoshard run wrote: move it away, or "
                "use a new --out-dir"
            )
        ranks.on_rank_0(lambda: self._folder.tidy(self.saver.damaged))
        self._status.folder = self._folder.path
        if continued:
            self._say_what_changes(continued, self._resumed, finished)

    def _open_logs(self) -> None:
        step = self._state.step
        if not self._resumed and self._status.read():
            self._console.warn(
                f"the last launch left no checkpoint; starting again from step {step}"
            )
        self._status.report("running", step)
        self._history = History(self._folder.path, step if self._resumed else None, self.cfg)

    def _has_foreign_metrics(self) -> bool:
        """A launch writes status.json before its first line."""
        metrics = self._folder.path / "metrics.jsonl"
        is_ours = "launch" in run_folder.read_status(self._folder.path)
        return metrics.exists() and metrics.stat().st_size > 0 and not is_ours

    def _say_what_changes(self, manifest: Manifest, resumed: bool, finished: bool) -> None:
        cfg, step, say = self.cfg, self._state.step, self._console.say
        changes = manifests.changed_settings(cfg, manifest)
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
            before = learning_rate(manifests.old_config(manifest), step)
            after = learning_rate(cfg, step)
            if not math.isclose(before, after, rel_tol=0.01):
                self._console.warn(f"the learning rate jumps from {before:.3g} to {after:.3g}")

    def end(self, trainer: _Trainer, is_complete: bool) -> int:
        """After the last save. Returns the exit code."""
        step, ranks = self._state.step, self.ranks
        reasons = ranks.together(lambda: self._emergency.reason)
        more: dict[str, Any] = {}
        if self.cfg.bitwise:
            more["digest"] = bitwise.digest(trainer.boxes(once=True), ranks)
        restart = not is_complete and elastic.should_restart(reasons, self._folder.launchers)
        if ranks.rank == 0 and step >= self.cfg.steps and is_complete:
            self._status.report("finished", step, **more)
            self._console.say(f"finished; saved {checkpoint.latest(self._folder.name())}")
        elif ranks.rank == 0:
            reason = next(filter(None, reasons), "--stop-after")
            self._status.report("stopped", step, reason=reason, **more)
            advice = f"run again {'without it ' if reason == '--stop-after' else ''}to go on"
            advice = "the other nodes go on" if restart else advice
            self._console.say(f"saved at step {step} ({reason}); {advice}")
        if more:
            self._console.say(f"digest {more['digest']}")
        ranks.together(lambda: None)  # once a rank has failed, torchrun ends the others
        return elastic.RESTART_ME if restart else 0

    def fail_as_diverged(self, skips: int = 0) -> NoReturn:
        """The save under way is finished first. This state is not worth saving."""
        self.saver.wait()
        gradients = f"{skips} gradients in a row were {bad_gradient(self.cfg)},"
        symptom = gradients if skips else "the validation loss is not finite"
        raise RunError(f"{symptom} at step {self._state.step}: lower --lr")

    # --- Between two steps -----------------------------------------------------------------------

    def speed_since(self, began: float) -> dict[str, float]:
        return measure(self.plan, self.mesh, time.perf_counter() - began)

    def log(self, metrics: dict[str, Any], losses: dict[str, float] | None = None) -> None:
        """One step's line, with each source's validation loss if it was evaluated."""
        corpora = [] if losses is None else self.data.corpora
        if unscored := [
            each.name or "the data" for each in corpora if each.name not in (losses or {})
        ]:
            self._console.warn_once(
                f"no validation token of {', '.join(unscored)} is scored, so there is no loss for "
                "it: raise --eval-tokens (0 reads all), or give tools.prepare a --seq-len"
            )
        if losses:
            each = {f"val_loss/{name}": loss for name, loss in losses.items() if name}
            metrics = metrics | {"val_loss": self.data.mean(losses)} | each
        if self._history and metrics.keys() - {"step"} and not self._status.is_superseded():
            self._history.add(metrics)
            self._console.progress(metrics, self.cfg)
            self._folder.look()
            if metrics["step"] % self.cfg.log_every == 0:
                self._status.report("running", metrics["step"])
        # As well as before each save, which may be far off. Not while an error is on its way.
        if metrics["step"] == self._first_step and sys.exception() is None:
            check_buffers_agree(self._model, self.ranks)

    def checkpoint_of(self, trainer: _Trainer) -> tuple[list[Box], Manifest, dict[str, bytes]]:
        """For a save that begins now: my boxes, the manifest's account of the run, and the small
        files to keep beside it."""
        step = self._state.step
        self.saver.wait()
        self.ranks.on_rank_0(lambda: self._folder.check(step))
        check_buffers_agree(trainer.model, self.ranks)
        self._watchdog.saving = self._emergency.reason is not None
        updates, stage = trainer.optimizer.updates, trainer.loader.order.stage
        info = manifests.describe(self.plan, updates, trainer.skips, stage)
        info["origin"] = self._origin
        if self.cfg.bitwise:
            info["bitwise"] = bitwise.conditions(self.cfg)
        files = self.data.tokenizer.files | run_folder.marks(self.cfg, step)
        return trainer.boxes(once=True), info, files


def _listed(names: list[str]) -> str:
    """Names that differ only in a layer's number are given once, as layers.N.adapter."""
    short = (re.sub(r"^layers\.\d+", "layers.N", name.split(".", 1)[1]) for name in names)
    return ", ".join(dict.fromkeys(short))


def _shown(value: Any) -> str:
    return "(none)" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
