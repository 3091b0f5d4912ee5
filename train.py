"""Train a GPT, in one process or in any layout of many.

    python train.py
    torchrun --nproc-per-node 8 train.py --tp 2 --pp 2 --ep 2 --n-expert 4

Every rank runs this file, which reads from the top: `train` resumes or starts a run, `loop` takes
steps and decides when to evaluate, save and stop, and `Trainer.step` is one update:

    data -> forward and backward -> add up the loss and the norm -> clip -> update

A layout is a parallelism configuration: the world size, and the degree of each kind of parallelism.
There is no separate code for one process, which is the layout in which every group has one rank.
The flags, the data formats, the optimizers and the logs are in support/, and can be skipped.
"""

import support

if __name__ == "__main__":  # importing torch takes seconds; signals wait until we can handle them
    support.hold_signals()

import functools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
from checkpoint import Box, Emergency, Manifest, TrainState
from model import Batch, ModelConfig, Transformer, hash32
from support import bitwise, compiling, edit_checks, hardware, rendezvous
from support.config import Config
from support.data import Data
from support.errors import UsageError
from support.job import Job, launch
from support.loader import Loader, Sequences
from support.logs import Tally, for_the_logs
from support.optimizers import Optimizer, learning_rate
from support.outline import check_tensors
from support.speed import measure


@record  # writes an exception's traceback to $TORCHELASTIC_ERROR_FILE, where torchrun looks for it
def train(argv: Sequence[str]) -> int:
    """One launch of a run. Returns the exit code."""
    emergency = Emergency()  # from here on, a signal such as SIGTERM only leaves a note
    with launch(argv, emergency) as job:  # reads the flags, joins the ranks and locks --out-dir
        cfg, trainer = job.cfg, Trainer(job.cfg, job.shape, job.data, job.mesh)
        if newest := job.saver.find():  # `job.saver` is a checkpoint.Checkpointer
            job.check_is_same_run(*newest)  # another model, other code or other data is refused
            trainer.resume(*newest)
        elif cfg.init_from or cfg.branch_from:
            job.start_from_other_run(trainer)  # fills the trainer from that run's checkpoint
        else:
            trainer.model.initialize(cfg.seed, cfg.init_std)

        # A fine-tune begins with an evaluation, and so does a launch after one that was cut short.
        # On a first reading, go on at `loop`.
        step = trainer.state.step
        evaluate_first = evaluates_at(cfg, step) and not job.has_logged_evaluation(step)
        if evaluate_first and step == 0:
            trainer.state.consumed_valid_samples = trainer.loader.n_validation
        if newest and step >= cfg.steps and not evaluate_first:
            return job.already_finished(trainer)  # says so, and changes nothing
        job.begin(trainer)  # prints the opening lines, and opens the logs

        try:
            is_complete = loop(trainer, job, emergency, evaluate_first)
        except UsageError:  # bad data, which all ranks met together, between two updates
            job.saver.emergency_save(trainer.state, *job.checkpoint_of(trainer))
            raise
        # The last save, whether we finished or were stopped. `checkpoint_of` is `trainer.boxes()`,
        # with a description of the run, and copies of model.py and the tokenizer's files.
        job.saver.emergency_save(trainer.state, *job.checkpoint_of(trainer))
        return job.end(trainer, is_complete)  # writes "finished" or "stopped" to status.json


def loop(trainer: "Trainer", job: Job, emergency: Emergency, evaluate_first: bool) -> bool:
    """Step, evaluate and save. Returns False if the ranks agreed to stop before they were done."""
    cfg, state, last_save = trainer.cfg, trainer.state, time.monotonic()
    last_step = cfg.steps if cfg.stop_after is None else min(cfg.steps, cfg.stop_after)
    if evaluate_first and not evaluate_and_log(trainer, job, emergency, {"step": state.step}):
        return False
    (stop,) = trainer.ranks.vote(emergency.is_declared())

    while state.step < last_step and not stop:
        began = time.perf_counter()
        metrics = trainer.step() | measure(job.plan, trainer.ranks.size, began)

        if trainer.skips >= 3:  # gradients in a row that were not finite
            job.log(metrics)
            job.fail_as_diverged(trainer.skips)  # raises, and saves nothing
        elif evaluates_at(cfg, state.step):
            state.consumed_valid_samples += trainer.loader.n_validation
            if not evaluate_and_log(trainer, job, emergency, metrics):
                return False
        else:
            job.log(metrics)

        # Signals and clocks differ between ranks, so they vote.
        minutes = (time.monotonic() - last_save) / 60
        stop, overdue = trainer.ranks.vote(emergency.is_declared(), 0 < cfg.save_minutes <= minutes)

        # A periodic save waits for a good step, or it could push out the last good checkpoint.
        periodic = (overdue or is_multiple(state.step, cfg.save_every)) and not trainer.skips
        if periodic or is_multiple(state.step, cfg.keep_every):
            job.saver.save(state, *job.checkpoint_of(trainer))  # training goes on while it writes
            last_save = time.monotonic()
    return state.step >= last_step


def evaluate_and_log(trainer: "Trainer", job: Job, emergency: Emergency, metrics: dict) -> bool:
    """Returns False if a request to stop cut the evaluation short. The next launch then does it."""
    losses = None
    try:
        losses = trainer.evaluate(give_up=emergency.is_declared)
    finally:  # the step is logged even if its evaluation fails
        job.log(metrics, losses)
    if losses and not math.isfinite(sum(losses.values())):
        job.fail_as_diverged()
    return losses is not None


def evaluates_at(cfg: Config, step: int) -> bool:
    if step == 0:  # worth knowing of a model that has been trained before
        return cfg.steps == 0 or cfg.init_from is not None
    return step == cfg.steps or is_multiple(step, cfg.eval_every)


def is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Trainer:
    """One rank's part of the model and the optimizer, and the step that all ranks take together."""

    def __init__(self, cfg: Config, shape: ModelConfig, data: Data, mesh: parallel.Mesh) -> None:
        self.cfg, self.mesh, self.state = cfg, mesh, TrainState()
        self.skips = 0  # steps in a row whose gradient was not finite
        self.ranks = rendezvous.all_ranks(mesh)
        self.loader, self.tally = Loader(cfg, data, self.ranks), Tally(cfg, mesh.device, self.ranks)

        dtype = getattr(torch, cfg.dtype)
        net = Transformer(shape, cfg.seq_len, mesh, dtype, cfg.dropout, cfg.moe_aux_coef)
        edit_checks.match_one_process(net)
        if cfg.compile:
            compiling.compile_layers(net, cfg, data.packed)
        # A bucket is one flat buffer of a layer's weights and gradients, and a rank's share is the
        # part that it updates: in one process, all of it. --bitwise has a bucket with exact sums.
        bucket = bitwise.make_sums_exact(net, cfg) if cfg.bitwise else parallel.Bucket
        dp = parallel.DataParallel(net.layers, dtype, mesh.shard_weights, bucket)
        self.model, self.data_parallel, self.optimizer = net, dp, Optimizer(cfg, dp)
        schedule = functools.partial(edit_checks.checked_schedule, cfg)  # parallel.make_schedule
        self.pipeline = parallel.Pipeline(net.chunks, mesh, dp, schedule, cfg.recompute)
        # This only watches the layers, and turns some mistakes of an edit into errors.
        self.pipeline.observers.append(edit_checks.GatheredWeights(net, dp).observe)

    def step(self) -> dict[str, Any]:
        """One update. Returns its metrics, which are the same on every rank."""
        cfg, state, buckets = self.cfg, self.state, self.data_parallel.buckets

        # Data. The counter alone decides which sequences are in the global batch. `mine` has this
        # rank's numbers in it, and those from `size` on are spares that count for nothing.
        size = cfg.global_batch_size
        mine = self._my_sequences(size)
        samples = state.consumed_train_samples + mine % size  # a spare one repeats a real one
        with self.pipeline.observed("data"):
            sequences = self.loader.training(samples)
        batches = self._micro_batches(sequences, mine >= size, samples)

        # The one rule: the loss is divided once, by the scored tokens of the global batch. A mean
        # over each micro-batch or rank would make the run depend on how the batch is cut.
        n_scored, n_tokens = self._count(sequences, mine < size, size)
        for batch in batches:
            batch.per_target, batch.per_position = 1 / max(n_scored, 1), 1 / n_tokens

        # Gradient accumulation. In one process, `pipeline.run` comes down to nanoGPT's loop:
        #
        #     for batch in batches:
        #         loss = model(batch)    # parallel.Pipeline._forward
        #         loss.backward()        # parallel.Pipeline._backward; it adds to the buckets
        #
        # With data parallelism it also sums the gradients over the replicas.
        for bucket in buckets:
            bucket.zero_grad()
        self.pipeline.run(batches, train=True)

        # Each rank has a part of the loss and of the squared norm. After one all-reduce every rank
        # has the same totals, so all of them decide alike.
        totals = self.tally.add_up(batches, squared_norm=self.data_parallel.squared_norm())
        state.step += 1
        state.consumed_train_samples += size
        norm, lr = math.sqrt(totals.pop("squared_norm")), learning_rate(cfg, state.step)
        metrics = {"step": state.step, **for_the_logs(totals), "grad_norm": norm, "lr": lr}

        with self.pipeline.observed("update"):
            if not math.isfinite(norm):  # skip the update
                self.skips += 1
                state.skipped_train_samples += size
                return metrics | {"skipped": True}
            self.skips = 0
            self.data_parallel.clip(norm, cfg.grad_clip)
            self.optimizer.step(lr)  # AdamW, on this rank's shares of the weights
            for bucket in buckets:
                if not bucket.frozen:
                    bucket.release()  # so the next forward pass gathers everyone's new shares
        return metrics

    def evaluate(self, give_up: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The validation loss of each source of data that has scored tokens. None if any rank
        gave up on the way."""
        losses, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        self.model.eval()
        try:
            for number, (source, first, size) in enumerate(self.loader.validation_batches()):
                if number > 0 and any(self.ranks.vote(give_up())):
                    return None
                mine = self._my_sequences(size)
                with self.pipeline.observed("data"):
                    sequences = self.loader.validation(source, first + mine, first + size)
                batches = self._micro_batches(sequences, mine >= size, samples=None)
                self.pipeline.run(batches, train=False)
                losses[source.name] += float(self.tally.add_up(batches)["loss"])
                counts[source.name] += self._count(sequences, mine < size, size)[0]
        finally:
            self.model.train()
        return {name: losses[name] / count for name, count in counts.items() if count}

    def _my_sequences(self, size: int) -> np.ndarray:
        """Data parallelism: which sequences of a batch of `size` this rank takes. Micro-batches are
        dealt out to the replicas as evenly as they go. A replica that gets one fewer still has to
        join every collective, so it runs a spare one, whose numbers are `size` and up."""
        micro_size, dp = self.cfg.micro_batch_size, self.mesh.dp
        n_micro = math.ceil(size / micro_size)
        mine = list(dp.span(n_micro))
        if len(mine) * dp.size < n_micro:
            mine.append(n_micro)
        return np.array([micro * micro_size + i for micro in mine for i in range(micro_size)])

    def _count(self, sequences: Sequences, counts: np.ndarray, size: int) -> list[int]:
        """The global batch's tokens in the loss mask, and those that are not padding. In text both
        are all of them. In chat data only the answers are scored. `counts` is False for a
        spare sequence."""
        if not sequences.masked:
            return [size * self.cfg.seq_len] * 2
        mine = torch.stack([sequences.scored, sequences.windows[:, :-1] >= 0])[:, counts]
        totals = self.ranks.sum(mine.sum((1, 2)))  # a replica's ranks all count the same
        return (totals * self.mesh.dp.size // self.ranks.size).tolist()

    def _micro_batches(self, sequences: Sequences, spare: np.ndarray, samples: Any) -> list[Batch]:
        """`samples` has each sequence's number in the run, or is None in an evaluation."""
        cfg, device, batches = self.cfg, self.mesh.device, []
        windows = hardware.send(sequences.windows, device)  # (B, T + 1)
        scored = hardware.send(sequences.scored, device)  # (B, T)
        for first in range(0, len(windows), cfg.micro_batch_size):
            some = slice(first, first + cfg.micro_batch_size)
            batch = self.model.batch(windows[some], scored[some])
            batch.spare, batch.document_starts = bool(spare[first]), sequences.starts[some]
            if cfg.dropout and samples is not None:
                numbers = hardware.send(torch.from_numpy(samples[some]), device)
                batch.noise = hash32(cfg.seed, numbers[:, None], batch.positions)  # (B, T/tp)
            batches.append(batch)
        return batches

    # A run is its weights, its optimizer state and a few counters. checkpoint.py sees them as
    # boxes, each a name and a range of numbers.

    def boxes(self, once: bool = False) -> list[Box]:
        """What this rank has of the weights, the optimizer state and the buffers. Several ranks
        may have the same box; with `once`, only the first of them gives it."""
        boxes = []
        for share in self.optimizer.shares:
            shard = share.shard
            if shard.replicas.copies.rank == 0 or not once:
                boxes.append(Box(f"model.{shard.name}", shard.shape, share.start, share.weights))
                boxes += self.optimizer.boxes(share, once)
        stage = self.mesh.of_whole
        if stage.sharers.rank == stage.copies.rank == 0 or not once:
            for name, buffer in self.model.saved_buffers().items():
                boxes.append(Box(f"buffer.{name}", tuple(buffer.shape), 0, buffer.view(-1)))
        return boxes

    def resume(self, path: Path, manifest: Manifest, state: TrainState) -> None:
        """Each rank reads its own boxes, whatever layout wrote them. A box may be absent only for a
        reason, such as the optimizer state of a weight that was frozen until now."""
        absent = check_tensors(path, manifest, self.model)
        absent += self.optimizer.make_room_for(manifest)
        checkpoint.load(path, manifest, [box for box in self.boxes() if box.name not in absent])
        self.state, self.skips = state, manifest["skips_in_a_row"]
        self.loader.go_on_from(manifest)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    support.errors.run_and_exit(lambda: train(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
