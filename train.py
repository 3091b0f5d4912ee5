"""Train a GPT, in one process or in any layout of many.

    python train.py
    torchrun --nproc-per-node 8 train.py --tp 2 --pp 2 --ep 2 --n-expert 4

Start at `Trainer.step` and `_Run.loop`, which are the algorithm. Parts 1, 2 and 4 look after the
user and the files, and can be left for later.

    1. Flags       what can be asked for, and what is refused
    2. Data        from files to the global batch of a step
    3. The update  AdamW, Muon, and one training step
    4. Logs        metrics.jsonl, TensorBoard, status.json, the console
    5. The run     resuming, the loop, stopping and failing
"""

import os
import signal

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_PARENT = os.getppid()
if __name__ == "__main__":  # importing torch takes seconds; signals wait until we can handle them
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

import contextlib
import functools
import itertools
import json
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
from checkpoint import Box, CheckpointError, TrainState
from model import Batch, Transformer
from support.data import Data, Tokens, shuffled
from support.errors import RunError, UsageError, one_line_errors, run_and_exit, user_errors
from support.files import list_files
from support.flags import Config, Parser, dashed, parse_flags
from support.hardware import fuse, start_mesh
from support.logs import Console, History, describe_run, read_history
from support.optimizers import Optimizer, learning_rate
from support.plan import Plan, prepare
from support.speed import measure
from support.tokenizer import Tokenizer

__all__ = [
    "Config",
    "Data",
    "Parser",
    "Plan",
    "RunError",
    "Tokenizer",
    "Tokens",
    "Trainer",
    "UsageError",
    "list_files",
]


class Trainer:
    """One rank's part of the model and the optimizer, and the step that all ranks take together."""

    def __init__(self, plan: Plan, mesh: parallel.Mesh) -> None:
        cfg, self.data, self.mesh = plan.cfg, plan.data, mesh
        self.cfg, self.state, self._micro = cfg, TrainState(), cfg.micro_batch_size or 1
        self.model = model = Transformer(
            plan.shape,
            cfg.seq_len,
            mesh,
            dtype=getattr(torch, cfg.dtype),
            virtual_stages=cfg.virtual_stages or 1,
            dropout=cfg.dropout,
            balance_coef=cfg.moe_aux_coef,
            fuse=fuse if cfg.compile else lambda function: function,
        )
        self._zeros = functools.partial(torch.zeros, dtype=model.master, device=mesh.device)
        self.data_parallel = parallel.DataParallel(model.layers)
        self.optimizer = Optimizer(cfg, self.data_parallel)
        activation = functools.partial(self._zeros, self._micro, cfg.seq_len // cfg.tp, cfg.n_embd)
        self.pipeline = parallel.Pipeline(
            model.chunks, mesh, self.data_parallel, cfg.schedule, cfg.recompute, activation
        )
        wanted = max(1, cfg.eval_tokens // cfg.seq_len) if cfg.eval_tokens else math.inf
        self.n_val = int(min(self.data.val.n_windows(cfg.seq_len), wanted))

    def step(
        self, votes: Callable[[], Sequence[bool]] = tuple
    ) -> tuple[dict[str, Any], list[bool]]:
        """One update. Returns its metrics and, for each of `votes`, whether any rank said yes."""
        cfg, state = self.cfg, self.state
        # Every rank reads the whole global batch, so all of them notice a bad token together.
        samples = state.consumed_train_samples + np.arange(cfg.global_batch_size)
        order = shuffled(samples, self.data.train.n_windows(cfg.seq_len), cfg.seed)
        windows = self.data.train.windows(order.tolist(), cfg.seq_len)
        noise = self.model.dropout_keys(cfg.seed, samples)
        batches = self._my_batches(windows, len(samples), noise)

        for bucket in self.data_parallel.buckets:
            bucket.grads.zero_()
        self.pipeline.run(batches, train=True)  # forward, backward, and the sums over replicas
        metrics, agreed = self._sum_reports(batches, self.data_parallel.squared_norm(), votes())

        state.step += 1
        state.consumed_train_samples += len(samples)
        norm, lr = metrics["grad_norm"], learning_rate(cfg, state.step)
        if math.isfinite(norm):  # every rank has the same number, so all decide alike
            if 0 < cfg.grad_clip < norm + 1e-6:
                for bucket in self.data_parallel.buckets:
                    bucket.my_grads.mul_(cfg.grad_clip / (norm + 1e-6))
            self.optimizer.step(lr)  # my shares only
            self.data_parallel.start_gathers()  # the others' arrive during the next forward pass
        else:
            state.skipped_train_samples += len(samples)
            metrics["skipped"] = True
        return {"step": state.step, **metrics, "lr": lr}, agreed

    def evaluate(self, give_up: Callable[[], bool] = bool) -> float | None:
        """The mean loss of the first `n_val` validation windows; None if any rank gave up."""
        total, size = 0.0, self.cfg.global_batch_size
        for first in range(0, self.n_val, size):
            numbers = range(first, min(first + size, self.n_val))
            windows = self.data.val.windows(numbers, self.cfg.seq_len)
            padding = -len(windows) % (self.mesh.dp.size * self._micro)
            windows = np.pad(windows, [(0, padding), (0, 0)], constant_values=-1)
            batches = self._my_batches(windows, self.n_val, noise=None)
            self.pipeline.run(batches, train=False)
            metrics, (gave_up,) = self._sum_reports(batches, self._zeros(()), [give_up()])
            if gave_up and numbers.stop < self.n_val:
                return None
            total += metrics["loss"]
        return total

    def _my_batches(self, windows: np.ndarray, n_total: int, noise: Tensor | None) -> list[Batch]:
        """This data-parallel rank's sequences of a global batch, cut into micro-batches."""
        mine, device = self.mesh.dp.span(len(windows)), self.mesh.device

        def cut(x: Tensor) -> Sequence[Tensor]:
            x = x[mine.start : mine.stop]
            if device.type == "cuda":  # from pinned memory, the copy does not wait for the GPU
                x = x.pin_memory().to(device, non_blocking=True)
            return x.to(device).split(self._micro)

        scale = 1 / (n_total * self.cfg.seq_len)
        noises = itertools.repeat(None) if noise is None else cut(noise)
        pairs = zip(cut(torch.from_numpy(windows)), noises, strict=False)
        return [self.model.batch(tokens, scale, keys) for tokens, keys in pairs]

    def _sum_reports(
        self, batches: list[Batch], squared_norm: Tensor, votes: Sequence[bool]
    ) -> tuple[dict[str, Any], list[bool]]:
        """The step's one reduction of numbers, and its one wait for the GPU. It has the same shape
        on every rank, whichever layers that holds."""
        layers, n_expert = self.model.cfg.expert_layers, self.cfg.n_expert
        sums = self._zeros(3 + len(votes) + len(layers) * n_expert)
        numbers, ballots, load = sums.split([3, len(votes), len(layers) * n_expert])
        numbers[0] += squared_norm
        for batch in batches:
            numbers[1] += 0.0 if batch.loss is None else batch.loss
            for layer, balance in batch.balance.items():
                numbers[2] += balance
                load.view(len(layers), -1)[layers.index(layer)] += batch.load[layer]
        for ballot, vote in zip(ballots, votes, strict=True):
            ballot.fill_(vote)
        self.mesh.world.all_reduce(sums)()

        squared, loss, aux_loss, *rest = sums.tolist()
        metrics: dict[str, Any] = {"loss": loss, "grad_norm": math.sqrt(squared)}
        if layers:
            counts = np.reshape(rest[len(votes) :], (len(layers), n_expert))
            # The busiest expert of any layer, against an even share.
            metrics |= {"aux_loss": aux_loss, "expert_load": float(counts.max() / counts.mean())}
        return metrics, [count > 0 for count in rest[: len(votes)]]

    def boxes(self, optimizer: bool = True, once: bool = False) -> list[Box]:
        """My shares of the weights and the optimizer state; with `once`, not if they are copies."""
        boxes = []
        for shard, start, weights, _ in self.optimizer.shares:
            if not (once and shard.replicas.copies.rank):
                tensors = {"model": weights} | (self.optimizer.state[shard] if optimizer else {})
                for kind, tensor in tensors.items():
                    boxes.append(Box(f"{kind}.{shard.name}", shard.shape, start, tensor))
        return boxes

    def load(self, path: Path, manifest: dict[str, Any], optimizer: bool) -> None:
        checkpoint.load(path, manifest, self.boxes(optimizer))
        self.data_parallel.start_gathers()


_MAX_SKIPS = 3  # steps in a row with a non-finite gradient that fail the run


class _Lifeline:
    """This rank's link to the outside: requests to stop, and status.json.

    A signal only leaves a note here. A rank that acted on it alone would leave the others waiting
    in a collective, so it becomes a vote, and all ranks stop after the same step.
    """

    def __init__(self) -> None:
        self.reason: str | None = None  # why this rank wants to stop
        self.deadline = math.inf
        self.out_dir: Path | None = None  # set once the folder is ours to write in
        self.launch, self.failing, self.born = "", False, time.monotonic()
        for number in _STOP_SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                signal.signal(number, self._note_signal)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            threading.Thread(target=self._watch, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _note_signal(self, number: int, _: object) -> None:
        self.reason = self.reason or signal.Signals(number).name

    def wants_to_stop(self) -> bool:
        if time.monotonic() > self.deadline:
            self.reason = self.reason or "--time-limit"
        return self.reason is not None

    def _watch(self) -> None:
        """Look out for two things that send no signal, or none that a stuck rank could handle."""
        while not self.failing:
            time.sleep(0.25)
            if os.getppid() != _PARENT:
                self.reason = self.reason or "the launcher died"
                if self.out_dir is None:  # nothing to save, and no launcher to connect through
                    os._exit(1)
            if self._launch_has_failed():  # a peer gave up, and we are still here
                time.sleep(0.75)
                if not self.failing:
                    self._exit_stuck()

    def _exit_stuck(self) -> None:
        @record
        def report() -> None:
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            raise TimeoutError("this rank is stuck at\n" + "".join(traceback.format_stack(frame)))

        with contextlib.suppress(TimeoutError):
            report()
        os._exit(1)

    def status(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if self.out_dir:
                return json.loads((self.out_dir / "status.json").read_bytes())
        return {}

    def _launch_has_failed(self) -> bool:
        status = self.status()
        return (status.get("state"), status.get("launch")) == ("failed", self.launch)

    def report(self, state: str, step: int, **more: Any) -> None:
        """Replace status.json in one move. The first failure stands: it caused the others."""
        if self.out_dir and not self._launch_has_failed():
            status = {"state": state, "step": step, "launch": self.launch} | more
            draft = self.out_dir / f".status_{os.environ.get('RANK', 0)}"
            with contextlib.suppress(OSError):  # a full disk must not hide the real error
                draft.write_text(json.dumps(status) + "\n")
                draft.replace(self.out_dir / "status.json")


class _Run:
    """A `Trainer` tied to its folder."""

    def __init__(self, plan: Plan, lifeline: _Lifeline) -> None:
        self.plan, self.cfg, self.lifeline = plan, plan.cfg, lifeline
        self.out_dir = Path(self.cfg.out_dir)
        lifeline.launch = parallel.connect(timedelta(seconds=self.cfg.timeout))
        self.saver = checkpoint.Checkpointer(
            self.out_dir, dist.group.WORLD, self.cfg.keep_last, lifeline.launch
        )
        self.leader = self.saver.rank == 0
        self.console = Console(silent=not self.leader)
        self.saver.lock(self.console.warn)
        self.trainer = Trainer(plan, start_mesh(self.cfg))
        self.history: History | None = None
        self.skips = 0  # non-finite steps in a row
        self.last_save = time.monotonic()

    def loop(self, evaluation_owed: bool) -> bool:
        """Train until the last step (True) or until the ranks agree to stop (False)."""
        cfg, trainer, state = self.cfg, self.trainer, self.trainer.state
        last = cfg.steps if cfg.stop_after is None else min(cfg.steps, cfg.stop_after)
        stop = any(self.saver.together(self.lifeline.wants_to_stop))
        if evaluation_owed and not self._log({"step": state.step}, evaluate=True):
            return False

        while state.step < last and not stop:
            began = time.perf_counter()
            metrics, (stop, save_by_clock) = trainer.step(self._votes)
            metrics |= measure(self.plan, trainer.mesh, time.perf_counter() - began)

            self.skips = self.skips + 1 if "skipped" in metrics else 0
            if self.skips >= _MAX_SKIPS:
                self._log(metrics, evaluate=False)
                self._diverged(f"the gradient was not finite {self.skips} steps in a row")

            if evaluate := self._evaluation_due(state.step):
                state.consumed_valid_samples += trainer.n_val
            if not self._log(metrics, evaluate):
                return False

            self._poll()  # the save in the background, if there is one
            save_by_step = cfg.save_every > 0 and state.step % cfg.save_every == 0
            if (save_by_step or save_by_clock) and not self.skips:
                self._save()
        return state.step >= cfg.steps

    def start(self) -> None:
        """Resume or begin, run the loop, and leave the folder in order."""
        cfg, lifeline, trainer = self.cfg, self.lifeline, self.trainer
        resumed = self._restore()
        state = trainer.state
        held = self.saver.together(lambda: sum(p.numel() for p in trainer.model.parameters()))
        self.console.say(describe_run(self.plan, held))
        # An evaluation is owed before the first step, or if a stop cut the last one short.
        line = self.saver.on_rank_0(lambda: read_history(self.out_dir, state.step)[1])
        owed = self._evaluation_due(state.step) and not (resumed and b"val_loss" in line)
        self.saver.tidy()
        lifeline.out_dir = self.out_dir
        if state.step >= cfg.steps and not owed:
            self.console.say(f"already finished at step {state.step}; raise --steps to go on")
            if self.leader and lifeline.status().get("state") != "finished":
                lifeline.report("finished", state.step)
            return

        if resumed:
            self.console.say(f"resumed from step {state.step}")
        elif owed:
            state.consumed_valid_samples += trainer.n_val
        if self.leader:
            if not resumed and lifeline.status():
                self.console.warn("the last launch left no checkpoint; starting again from step 0")
            lifeline.report("running", state.step)
            self.history = History(self.out_dir, state.step if resumed else None, cfg)
        try:
            finished = self.loop(owed)
        except UsageError:  # a bad token: all ranks met it together, between two updates
            self._save_now()
            raise
        self._save_now()
        reason = next(filter(None, self.saver.together(lambda: lifeline.reason)), "--stop-after")
        if self.leader and finished:
            lifeline.report("finished", state.step)
            self.console.say(f"finished; saved {checkpoint.latest(self.out_dir)}")
        elif self.leader:
            lifeline.report("stopped", state.step, reason=reason)
            advice = "without it " if reason == "--stop-after" else ""
            self.console.say(f"saved at step {state.step} ({reason}); run again {advice}to go on")

    def _votes(self) -> list[bool]:
        """Stop? Save? Signals and clocks differ between ranks, so both are put to the vote."""
        minutes = (time.monotonic() - self.last_save) / 60
        return [self.lifeline.wants_to_stop(), 0 < self.cfg.save_minutes <= minutes]

    def _evaluation_due(self, step: int) -> bool:
        cfg = self.cfg
        if step == 0:  # worth knowing of a model that has been trained before
            return cfg.steps == 0 or cfg.init_from is not None
        return step == cfg.steps or (cfg.eval_every > 0 and step % cfg.eval_every == 0)

    def _log(self, metrics: dict[str, Any], evaluate: bool) -> bool:
        """Evaluate if asked, and record the step. False if a stop cut the evaluation short."""
        try:
            loss = self.trainer.evaluate(self.lifeline.wants_to_stop) if evaluate else None
            if loss is not None:
                metrics["val_loss"] = loss
        finally:  # the step itself happened, whatever became of its evaluation
            if self.history and len(metrics) > 1:
                self.history.add(metrics)
                self.console.progress(metrics, self.cfg)
                if metrics["step"] % self.cfg.log_every == 0:
                    self.lifeline.report("running", metrics["step"])
        if not math.isfinite(loss or 0.0):
            self._diverged("the validation loss is not finite")
        return loss is not None or not evaluate

    def _diverged(self, symptom: str) -> NoReturn:
        self._poll(wait=True)
        raise RunError(f"{symptom} at step {self.trainer.state.step}: lower --lr")

    def _restore(self) -> bool:
        """Load the folder's newest good checkpoint (True), or else the initial weights (False)."""
        cfg, trainer = self.cfg, self.trainer
        if found := self.saver.find(self.console.warn):
            path, manifest, trainer.state = found
            self._check_same_run(manifest)
            trainer.load(path, manifest, optimizer=True)
            trainer.optimizer.updates, self.skips = manifest["updates"], manifest["skips_in_a_row"]
        elif cfg.init_from:
            path = self.saver.on_rank_0(lambda: checkpoint.locate(cfg.init_from or ""))
            trainer.load(path, self.saver.verify(path), optimizer=False)
        else:
            trainer.model.initialize(cfg.seed, cfg.init_std or 0.0)
        return bool(found)

    def _identity(self) -> dict[str, Any]:
        cfg, shape, data = self.plan
        return {"model": vars(shape), "config": vars(cfg), "data": data.fingerprint}

    def _check_same_run(self, manifest: dict[str, Any]) -> None:
        """The layout and the hyper-parameters may change. These would make it another run."""

        def fixed(run: dict[str, Any]) -> dict[str, Any]:
            flags = {name: run["config"].get(name) for name in ("seq_len", "seed", "optimizer")}
            data = {f"{split} data of": text for split, text in run["data"].items()}
            return {dashed(name): value for name, value in (run["model"] | flags).items()} | data

        old, new = fixed(manifest), fixed(self._identity())
        changes = [
            f"{name} {old.get(name)} (now {new[name]})"
            for name in new
            if old.get(name) != new[name]
        ]
        if Tokenizer(manifest["tokenizer"]).conflicts_with(self.plan.data.tokenizer):
            changes.append(f"another tokenizer ({Tokenizer(manifest['tokenizer'])})")
        if changes:
            raise UsageError(
                f"{self.cfg.out_dir} holds a run with {'; '.join(changes)}: use a new --out-dir, "
                f"with --init-from {self.cfg.out_dir} to start from its weights"
            )

    def _save(self) -> None:
        self._poll(wait=True)
        trainer, tokenizer = self.trainer, self.plan.data.tokenizer
        info = self._identity() | {"tokenizer": tokenizer.about}
        info |= {"updates": trainer.optimizer.updates, "skips_in_a_row": self.skips}
        sync = self.history.sync if self.history else lambda: None  # never ahead of the history
        self.saver.save(trainer.state, trainer.boxes(once=True), info, tokenizer.files, sync)
        self.last_save = time.monotonic()

    def _poll(self, wait: bool = False) -> None:
        try:
            self.saver.poll(wait)
        except CheckpointError as error:
            self.console.warn(f"a save failed, and the next will try again: {error}")

    def _save_now(self) -> None:
        """The last save of a launch. There is no next one, so its failure is the run's."""
        self._poll(wait=True)
        if self.saver.saved_step != self.trainer.state.step:
            self._save()
            self.saver.poll(wait=True)


@record  # writes an exception to the error file from which torchrun names the root cause
@one_line_errors()
def _train(argv: Sequence[str]) -> None:
    lifeline, run = _Lifeline(), None
    try:
        with user_errors():
            plan = prepare(parse_flags(argv), int(os.environ.get("WORLD_SIZE", 1)))
        if plan.cfg.time_limit is not None:
            lifeline.deadline = lifeline.born + plan.cfg.time_limit
        run = _Run(plan, lifeline)
        run.start()
    except Exception as error:
        lifeline.failing = True
        step, rank = run.trainer.state.step if run else 0, int(os.environ.get("RANK", 0))
        lifeline.report("failed", step, rank=rank, error=f"{type(error).__name__}: {error}")
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            # We only lost a peer. torchrun blames the earliest failure, in whole seconds.
            time.sleep(2.5)
        raise


def main(argv: Sequence[str] | None = None) -> NoReturn:
    run_and_exit(lambda: _train(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
