"""Train a GPT, in one process or in any layout of many.

    python train.py
    torchrun --nproc-per-node 8 train.py --tp 2 --pp 2 --ep 2 --n-expert 4

`loop` and `Trainer.step` are the algorithm, and every rank runs them:

    data -> forward and backward -> clip -> update -> evaluate -> log -> save

There is no separate code for one process: it is the layout in which every group has one rank.
The flags, the data's formats, the optimizers and the logs are in support/, and can be skipped.
"""

from support import startup

if __name__ == "__main__":  # importing torch takes seconds; signals wait until we can handle them
    startup.hold_signals()

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

import checkpoint
import parallel
from checkpoint import Box, TrainState
from model import Batch, Transformer
from support import hardware, resume
from support.errors import UsageError, run_and_exit
from support.exports import *  # noqa: F403  (what programs import from here; unused below)
from support.loader import Loader, Sequences
from support.optimizers import Optimizer, learning_rate
from support.plan import Plan
from support.run import Run, launch
from support.tally import Tally


def loop(trainer: "Trainer", run: Run) -> None:
    """Train until the last step, or until the ranks agree to stop."""
    state = trainer.state
    stop = run.catch_up()  # an evaluation may be owed, and a signal may have come already
    while state.step < run.last_step and not stop:
        # Data, forward and backward, clip, update. Signals and clocks differ between ranks, so
        # the step also takes a vote: shall we stop, and has --save-minutes gone by?
        with run.stopwatch():
            metrics, (stop, minutes_are_up) = trainer.step(run.ballots)

        # Evaluate. A signal cuts that short: the loss is None, and the next launch catches up.
        try:
            if run.evaluation_is_due():
                state.consumed_valid_samples += trainer.n_val
                metrics["val_loss"] = trainer.evaluate(give_up=run.emergency.is_declared)
                stop = stop or metrics["val_loss"] is None
        finally:
            # Log, whatever became of the evaluation.
            run.log(metrics)
        run.fail_if_diverged(metrics)

        # Save. A thread does the writing, while training goes on.
        save = run.save_is_due(minutes_are_up)
        run.poll_save(wait=save)  # one save at a time
        if save:
            run.saver.save(state, trainer.boxes(once=True), *run.records())


class Trainer:
    """One rank's part of the model and the optimizer, and the step that all ranks take together."""

    def __init__(self, plan: Plan, mesh: parallel.Mesh) -> None:
        cfg = plan.cfg
        self.cfg, self.data, self.mesh, self.state = cfg, plan.data, mesh, TrainState()
        self.skips = 0  # steps in a row whose gradient was not finite
        self.micro_batch_size, dtype = cfg.micro_batch_size or 1, getattr(torch, cfg.dtype)
        self.model = Transformer(
            plan.shape,
            cfg.seq_len,
            mesh,
            dtype=dtype,
            virtual_stages=cfg.virtual_stages or 1,
            dropout=cfg.dropout,
            balance_coef=cfg.moe_aux_coef,
            fuse=hardware.fuse if cfg.compile else lambda function: function,
        )
        if cfg.compile:
            hardware.compile_blocks(self.model, cfg)
        kind = parallel.ShardedDataParallel if mesh.shard_weights else parallel.DataParallel
        self.data_parallel = kind(self.model.layers, dtype)
        self.optimizer = Optimizer(cfg, self.data_parallel)

        def new_activation() -> Tensor:  # what one pipeline stage sends to the next
            shape = self.micro_batch_size, cfg.seq_len // (cfg.tp * cfg.cp), cfg.n_embd
            return torch.empty(shape, dtype=self.model.master, device=mesh.device)

        self.pipeline = parallel.Pipeline(
            self.model.chunks, mesh, self.data_parallel, cfg.schedule, cfg.recompute, new_activation
        )
        self.loader, self.tally = Loader(plan, mesh), Tally(mesh, self.model.master)
        self.n_val = self.loader.n_val

    def step(
        self, votes: Callable[[], Sequence[bool]] = lambda: []
    ) -> tuple[dict[str, Any], list[bool]]:
        """One update. Returns its metrics and, for each of `votes`, whether any rank said yes."""
        cfg, state, data_parallel = self.cfg, self.state, self.data_parallel

        # Data: my sequences of the global batch. Which they are depends only on this counter.
        sequences = self.loader.training(state.consumed_train_samples)
        noise = self.model.dropout_keys(cfg.seed, sequences.numbers)

        # The one rule: the loss is divided once, by the scored tokens of the global batch. A mean
        # over each micro-batch or rank would make the run depend on how the batch is cut.
        scale = 1 / self._count_scored(sequences).clamp(min=1)
        batches = self._micro_batches(sequences, scale, noise)

        # Forward and backward, for each micro-batch. Gradients add up, and then over replicas.
        data_parallel.zero_grad()
        self.pipeline.run(batches, train=True)

        # Add up the ranks' parts of the loss, the gradient's norm and whatever the model logged.
        # From here on every rank has the same numbers, so all decide alike.
        metrics = self.tally.metrics(batches, data_parallel.squared_norm())
        agreed = self._vote(votes())
        state.step += 1
        state.consumed_train_samples += cfg.global_batch_size
        norm, lr = metrics["grad_norm"], learning_rate(cfg, state.step)
        metrics = {"step": state.step, **metrics, "lr": lr}
        if not math.isfinite(norm):  # skip the update
            self.skips += 1
            state.skipped_train_samples += cfg.global_batch_size
            metrics["skipped"] = True
        else:
            self.skips = 0
            # Clip.
            if 0 < cfg.grad_clip < norm + 1e-6:
                for bucket in data_parallel.buckets:
                    bucket.my_grads.mul_(cfg.grad_clip / (norm + 1e-6))
            # Update my shares. The other ranks' arrive during the next forward pass.
            self.optimizer.step(lr)
            data_parallel.start_gathers()
        return metrics, agreed

    def evaluate(self, give_up: Callable[[], bool] = lambda: False) -> float | None:
        """The mean loss of the first `n_val` validation windows; None if any rank gave up."""
        total, size = 0.0, self.cfg.global_batch_size
        n_scored: Any = 0
        self.model.eval()
        try:
            for first in range(0, self.n_val, size):
                last = min(first + size, self.n_val)
                sequences = self.loader.validation(first, last)
                batches = self._micro_batches(sequences, scale=1.0, noise=None)
                self.pipeline.run(batches, train=False)
                total += self.tally.metrics(batches)["loss"]
                n_scored += self._count_scored(sequences)
                (gave_up,) = self._vote([give_up()])
                if gave_up and last < self.n_val:
                    return None
        finally:
            self.model.train()
        return total / max(float(n_scored), 1)

    def _count_scored(self, sequences: Sequences) -> Tensor:
        """The global batch's scored tokens: all of them, or in chat data only the answers."""
        mine = sequences.scored.sum(dtype=self.model.master)
        if not sequences.masked:
            return mine.new_tensor(sequences.n_positions)
        count = hardware.send(mine, self.mesh.device)
        wait = self.mesh.dp.all_reduce(count)  # a collective starts, and returns how to wait for it
        wait()
        return count

    def _micro_batches(
        self, sequences: Sequences, scale: float | Tensor, noise: Tensor | None
    ) -> list[Batch]:
        windows = hardware.send(sequences.windows, self.mesh.device)  # (B, T + 1)
        scored = hardware.send(sequences.scored, self.mesh.device)  # (B, T)
        noise = None if noise is None else hardware.send(noise, self.mesh.device)
        batches = []
        for first in range(0, len(windows), self.micro_batch_size):
            rows = slice(first, first + self.micro_batch_size)
            keys = None if noise is None else noise[rows]
            batch = self.model.batch(windows[rows], scale, keys, scored[rows])
            batch.per_position = 1 / sequences.n_positions  # the balance loss counts them all
            batches.append(batch)
        return batches

    def _vote(self, ballots: Sequence[bool]) -> list[bool]:
        """A rank that could not read its data has run on padding, to keep in step with the others.
        Now they all learn of it, before any weight has changed."""
        ballots = [*ballots, self.loader.error is not None]
        *agreed, bad_data = checkpoint.vote(ballots, self.mesh.world.handle, self.mesh.device)
        if bad_data:
            raise self.loader.first_error()
        return agreed

    def boxes(self, optimizer: bool = True, once: bool = False) -> list[Box]:
        """My shares of the weights and the optimizer state. Under --optimizer-instances several
        ranks have the same share; with `once`, only the first of them gives it."""
        boxes = []
        for shard, start, weights, _ in self.optimizer.shares:
            if shard.replicas.copies.rank == 0 or not once:
                tensors = {"model": weights} | (self.optimizer.state[shard] if optimizer else {})
                for kind, tensor in tensors.items():
                    boxes.append(Box(f"{kind}.{shard.name}", shard.shape, start, tensor))
        return boxes

    def load(self, path: Path, manifest: dict[str, Any], optimizer: bool) -> None:
        """Each rank reads its own shares, whatever layout wrote them."""
        resume.check_weights(path, manifest, self.model.cfg, self.cfg.seq_len)
        checkpoint.load(path, manifest, self.boxes(optimizer))
        self.data_parallel.start_gathers()

    def resume(self, path: Path, manifest: dict[str, Any], state: TrainState) -> None:
        """This is all that a run is: weights, optimizer state and a few counters."""
        self.load(path, manifest, optimizer=True)
        self.state, self.skips = state, manifest["skips_in_a_row"]
        self.optimizer.updates = manifest["updates"]

    def initialize(self, source: tuple[Path, dict[str, Any]] | None) -> None:
        """Begin a run: with new weights, or from the checkpoint of --init-from or --branch-from."""
        if source is None:
            self.model.initialize(self.cfg.seed, self.cfg.init_std or 0.0)
        elif self.cfg.branch_from:
            self.resume(*source, checkpoint.read_state(source[0]))
        else:
            self.load(*source, optimizer=False)


def _train(argv: Sequence[str]) -> None:
    with launch(argv) as run:  # read the flags, join the other ranks, and lock --out-dir
        trainer = Trainer(run.plan, run.mesh)
        if not run.begin(trainer):  # resume from the folder's newest checkpoint, or initialize
            return  # it is finished already
        try:
            loop(trainer, run)
        except UsageError:  # bad data, which all ranks met together, between two updates
            run.saver.emergency_save(trainer.state, trainer.boxes(once=True), *run.records())
            raise
        # After a signal, and after the last step too, this save is the last chance.
        run.saver.emergency_save(trainer.state, trainer.boxes(once=True), *run.records())
        run.end()


def main(argv: Sequence[str] | None = None) -> NoReturn:
    run_and_exit(lambda: _train(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
