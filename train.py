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
from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.distributed.elastic.multiprocessing.errors import record

import checkpoint
import parallel
from checkpoint import Box, Checkpoint, Checkpointer, Emergency, Json, Manifest, TrainState
from model import Batch, ModelConfig, Transformer, hash32
from support import bitwise, compiling, edit_checks, fast_paths, hardware, metrics, rendezvous
from support.config import Config
from support.data import Data
from support.digest import digest
from support.errors import RunError, UsageError, run_and_exit
from support.gathered_weights import GatheredWeights
from support.launch import Launch, start_launch
from support.loader import Loader, Sequences
from support.optimizers import Optimizer, learning_rate
from support.outline import check_tensors
from support.speed import measure


@record  # writes an exception's traceback to $TORCHELASTIC_ERROR_FILE, where torchrun looks for it
def train(argv: Sequence[str]) -> int:
    """One launch of a run. Returns the exit code."""
    emergency = Emergency()  # from here on, a signal such as SIGTERM only sets a flag
    with start_launch(argv, emergency, __file__) as launch:  # joins the ranks, and locks --out-dir
        # How far has the run got? Its newest checkpoint says so, and a new run has none.
        newest = checkpoint.find_newest(launch.folder.path, launch.ranks, launch.console.warn)
        # What was it told? `cfg` has this launch's flags, and the last launch's for the rest. Flags
        # that do not fit the checkpoint, such as another seed, are refused here. `shape` has the
        # model's sizes, and `parent` is the checkpoint of --init-from or --branch-from, if any.
        (cfg, shape, data), parent = launch.admit(newest)

        trainer = Trainer(cfg, shape, data, hardware.start_mesh(cfg))
        if newest:
            trainer.resume(*newest)
        else:
            trainer.start(parent)
        state = trainer.state

        # Add this launch to launches.jsonl, and print the opening lines.
        launch.begin(state, trainer.n_held(), trainer.plain_paths)
        trainer.pipeline.observers.append(launch.watchdog.observe)  # which reports a hang
        checkpointer = Checkpointer(
            out_dir=launch.folder.path,
            ranks=launch.writers,  # all ranks again, in a group for the threads that save
            launch=launch.folder.launch,  # a random name
            saved_step=state.step if newest else None,
            warn=launch.console.warn,
            before_commit=launch.folder.check_is_ours,  # no other job has taken the folder
            after_commit=launch.pruner.after_commit,  # deletes old checkpoints
        )

        try:
            loop(trainer, checkpointer, launch, emergency)
        except UsageError:  # bad data, which all ranks met together, between two updates
            checkpointer.emergency_save(state, *contents(trainer, launch))
            raise
        except RunError:  # this state is not worth saving, but a save that is under way is
            checkpointer.wait()
            raise
        checkpointer.emergency_save(state, *contents(trainer, launch))  # finished, or stopped

        bits = digest(trainer.boxes(once=True), trainer.ranks) if cfg.bitwise else None
        return launch.end(state.step, bits)


def loop(
    trainer: "Trainer", checkpointer: Checkpointer, launch: Launch, emergency: Emergency
) -> None:
    """Step, evaluate and save, until the last step or until the ranks agree to stop."""
    cfg, state = trainer.cfg, trainer.state
    first_step = state.step + 1
    last_step = cfg.steps if cfg.stop_after is None else min(cfg.steps, cfg.stop_after)
    last_save = time.monotonic()

    if evaluates_at(cfg, state.step) and not launch.is_evaluated:  # one may have been cut short
        evaluate_and_log(trainer, launch, emergency, {"step": state.step})
    (stop,) = trainer.ranks.vote(emergency.is_declared())

    while state.step < last_step and not stop:
        began = time.perf_counter()
        line = trainer.step()
        line |= measure(cfg, trainer.model.cfg, trainer.ranks.size, began)

        if trainer.skips >= 3:
            launch.log(line)
            raise RunError(f"3 gradients in a row are not finite at step {state.step}: lower --lr")
        if evaluates_at(cfg, state.step):
            state.consumed_valid_samples += trainer.loader.n_validation
            evaluate_and_log(trainer, launch, emergency, line)
        else:
            launch.log(line)
        if state.step == first_step:  # each save checks this too, but the first may be far off
            edit_checks.check_replicas_agree(trainer.model, trainer.ranks)

        # Signals and clocks differ between ranks, so they vote.
        minutes = (time.monotonic() - last_save) / 60
        stop, overdue = trainer.ranks.vote(emergency.is_declared(), 0 < cfg.save_minutes <= minutes)

        # A periodic save waits for a good step, or it could push out the last good checkpoint.
        periodic = (overdue or is_multiple(state.step, cfg.save_every)) and not trainer.skips
        if periodic or is_multiple(state.step, cfg.keep_every):
            checkpointer.save(state, *contents(trainer, launch))  # training goes on while it writes
            last_save = time.monotonic()


def evaluate_and_log(trainer: "Trainer", launch: Launch, emergency: Emergency, line: Json) -> None:
    """A request to stop cuts the evaluation short, and the next launch then does it."""
    losses = None
    try:
        losses = trainer.evaluate(should_stop=emergency.is_declared)
    finally:  # the step is logged even if its evaluation fails
        launch.log(line, losses)
    if losses and not math.isfinite(sum(losses.values())):
        raise RunError(f"the validation losses are not finite at step {line['step']}: lower --lr")


def contents(trainer: "Trainer", launch: Launch) -> tuple[list[Box], Manifest, dict[str, bytes]]:
    """Of a checkpoint: my boxes, the manifest's account of the run, and some small files."""
    edit_checks.check_replicas_agree(trainer.model, trainer.ranks)
    about, files = launch.prepare_save(trainer.state.step)
    progress = {
        "updates": trainer.optimizer.updates,
        "skips_in_a_row": trainer.skips,
        "stage": trainer.loader.order.stage,
    }
    return trainer.boxes(once=True), about | progress, files


def evaluates_at(cfg: Config, step: int) -> bool:
    if step == 0:  # worth knowing of a model that has been trained before
        return cfg.steps == 0 or cfg.init_from is not None
    return step == cfg.steps or is_multiple(step, cfg.eval_every)


def is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Trainer:
    """One rank's part of the model and the optimizer, and the step that all ranks take together."""

    def __init__(self, cfg: Config, shape: ModelConfig, data: Data, mesh: parallel.Mesh) -> None:
        self.cfg = cfg
        self.mesh = mesh
        self.ranks = rendezvous.all_ranks(mesh)
        self.state = TrainState()
        self.skips = 0  # steps in a row whose gradient was not finite
        self.loader = Loader(cfg, data, self.ranks)
        self._my_shapes: dict[str, torch.Size] = {}  # of what this rank has last reported,
        self._shapes: dict[str, torch.Size] = {}  # and of what all ranks have

        dtype = getattr(torch, cfg.dtype)
        self.model = Transformer(shape, cfg.seq_len, mesh, dtype, cfg.dropout, cfg.moe_aux_coef)
        edit_checks.match_one_process(self.model)

        # A bucket is one flat buffer of a layer's weights and gradients, and a rank's share is the
        # part that it updates: in one process, all of it. --bitwise has a bucket with exact sums.
        bucket = bitwise.make_sums_exact(self.model, cfg) if cfg.bitwise else parallel.Bucket
        dp = parallel.DataParallel(self.model.layers, dtype, mesh.shard_weights, bucket)
        self.data_parallel = dp
        schedule = functools.partial(edit_checks.checked_schedule, cfg)  # parallel.make_schedule
        self.pipeline = parallel.Pipeline(self.model.chunks, mesh, dp, schedule, cfg.recompute)
        # This only watches the layers, and turns some mistakes of an edit into errors.
        self.pipeline.observers.append(GatheredWeights(self.model, dp).observe)

        # Speed. Some of the layers' methods give way to faster ones that compute the same.
        fast = fast_paths.FastPaths(self.model, cfg, data.packed, self.ranks)
        self.pipeline.observers.append(fast.observe)
        self.plain_paths = fast.refused  # those that stay as they are, for the opening lines
        if cfg.compile:
            compiling.compile_layers(self.model, cfg, data.packed and not fast.packs_documents)

        # This comes last, so that the checks above can use the memory that its state will take.
        self.optimizer = Optimizer(cfg, dp)

    def step(self) -> Json:
        """One update. Returns its metrics, which are the same on every rank."""
        cfg, state = self.cfg, self.state

        # Data. The counter alone decides which sequences are in the global batch. `mine` has this
        # rank's numbers in it, and those from `size` on are dummies that count for nothing.
        size = cfg.global_batch_size
        mine = self._my_sequences(size)
        samples = state.consumed_train_samples + mine % size  # a dummy repeats a real one
        with self.pipeline.observed(parallel.Phase.DATA):
            sequences = self.loader.training(samples)
        batches = self._micro_batches(sequences, mine < size, samples)

        # The one rule: the loss is divided once, by the scored tokens of the global batch. A mean
        # over each micro-batch or rank would make the run depend on how the batch is cut.
        n_scored, n_tokens = self._count(sequences, mine < size, size)
        for batch in batches:
            batch.per_target = 1 / max(n_scored, 1)
            batch.per_position = 1 / n_tokens

        # Gradient accumulation. In one process, `pipeline.run` comes down to nanoGPT's loop:
        #
        #     for batch in batches:
        #         loss = model(batch)    # parallel.Pipeline._forward
        #         loss.backward()        # parallel.Pipeline._backward; it adds to the buckets
        #
        # With data parallelism it also sums the gradients over the replicas.
        for bucket in self.data_parallel.buckets:
            bucket.zero_grad()
        self.pipeline.run(batches, train=True)

        # Each rank has a part of the loss and of the squared norm. After one all-reduce every rank
        # has the same totals, so all of them decide alike.
        totals = self._add_up(batches, squared_norm=self.data_parallel.squared_norm())
        norm = math.sqrt(totals.pop("squared_norm"))
        state.step += 1
        state.consumed_train_samples += size
        lr = learning_rate(cfg, state.step)
        line = {"step": state.step, **metrics.of_step(totals, self.model.cfg)}
        line |= {"grad_norm": norm, "lr": lr}

        with self.pipeline.observed(parallel.Phase.UPDATE):
            if not math.isfinite(norm):  # skip the update
                self.skips += 1
                state.skipped_train_samples += size
                return line | {"skipped": True}
            self.skips = 0
            self.data_parallel.clip(norm, cfg.grad_clip)
            self.optimizer.step(lr)  # AdamW, on this rank's shares of the weights
            for bucket in self.data_parallel.buckets:
                if not bucket.frozen:
                    bucket.mark_stale()  # so the next forward pass gathers everyone's new shares
        return line

    def evaluate(self, should_stop: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The validation loss of each source of data that has scored tokens. None if any rank had
        to stop on the way."""
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        self.model.eval()
        try:
            for number, (source, first, size) in enumerate(self.loader.validation_batches()):
                if number > 0 and any(self.ranks.vote(should_stop())):
                    return None
                mine = self._my_sequences(size)
                with self.pipeline.observed(parallel.Phase.DATA):
                    sequences = self.loader.validation(source, first + mine, first + size)
                batches = self._micro_batches(sequences, mine < size, samples=None)
                self.pipeline.run(batches, train=False)
                totals = self._add_up(batches)
                sums[source.name] += float(totals.get("cross_entropy", totals["loss"]))
                counts[source.name] += self._count(sequences, mine < size, size)[0]
        finally:
            self.model.train()
        return {name: sums[name] / count for name, count in counts.items() if count}

    def _my_sequences(self, size: int) -> np.ndarray:
        """Data parallelism: which sequences of a batch of `size` this rank takes. Micro-batches are
        dealt out to the replicas as evenly as they go. A replica that gets one fewer still has to
        join every collective, so it runs a dummy, whose numbers are `size` and up."""
        micro_size = self.cfg.micro_batch_size
        n_micro = math.ceil(size / micro_size)
        mine = list(self.mesh.dp.span(n_micro))
        if len(mine) * self.mesh.dp.size < n_micro:
            mine.append(n_micro)
        return np.array([micro * micro_size + i for micro in mine for i in range(micro_size)])

    def _micro_batches(
        self, sequences: Sequences, is_real: np.ndarray, samples: np.ndarray | None
    ) -> list[Batch]:
        """`samples` has each sequence's number in the run, or is None in an evaluation."""
        cfg, device = self.cfg, self.mesh.device
        windows = hardware.send(sequences.windows, device)  # (B, T + 1)
        scored = hardware.send(sequences.scored, device)  # (B, T)
        batches = []
        for first in range(0, len(windows), cfg.micro_batch_size):
            some = slice(first, first + cfg.micro_batch_size)
            batch = self.model.batch(windows[some], scored[some])
            batch.is_dummy = not is_real[first]
            batch.document_starts = sequences.starts[some]
            if cfg.dropout and samples is not None:
                numbers = hardware.send(torch.from_numpy(samples[some]), device)
                batch.noise = hash32(cfg.seed, numbers[:, None], batch.positions)  # (B, T/tp)
            batches.append(batch)
        return batches

    def _count(self, sequences: Sequences, is_real: np.ndarray, size: int) -> list[int]:
        """How many of the global batch's tokens are scored, and how many are not padding. In chat
        data only the answers are scored. `is_real` is False for a dummy sequence."""
        if not sequences.masked:  # in plain text every token is both
            return [size * self.cfg.seq_len] * 2
        n_scored = sequences.scored[is_real].sum()
        n_tokens = (sequences.windows[is_real, :-1] >= 0).sum()
        totals = self.ranks.sum(torch.stack([n_scored, n_tokens]))
        # The tp, cp and pp ranks of a replica have all counted the same sequences.
        times_counted = self.ranks.size // self.mesh.dp.size
        return (totals // times_counted).tolist()

    def _add_up(self, batches: list[Batch], **more: list[Tensor]) -> dict[str, Tensor]:
        """By name, the totals of what the layers have reported on all ranks, and of `more`."""
        parts = defaultdict(list, more)
        for batch in batches:
            for reports in batch.reports.values():
                for name, part in reports:
                    parts[name].append(part)
        stacks = {name: torch.stack(some) for name, some in parts.items() if some}
        if self.cfg.bitwise:
            return bitwise.add_up_exactly(stacks, self._all_reduce)
        master = self.model.setup.master
        return self._all_reduce({name: x.sum(0, dtype=master) for name, x in stacks.items()})

    def _all_reduce(self, mine: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sum named tensors over all ranks, as one vector. That is done on the CPUs, which need the
        totals anyway; on GPUs it would take a communicator of its own."""
        # A pipeline stage knows only the names that its own layers report, yet the vector has to be
        # laid out alike on all ranks. So they exchange their names whenever those change. Older
        # names get no place, since a number's place decides the order of its sum, and its last bit.
        my_shapes = {name: x.shape for name, x in mine.items()}
        if any(self.ranks.vote(my_shapes != self._my_shapes)):
            self._my_shapes = my_shapes
            self._shapes = dict(ChainMap(*self.ranks.together(lambda: my_shapes)))
        names = sorted(self._shapes)

        parts = []
        for name in names:
            absent = torch.zeros(self._shapes[name], device=self.mesh.device)
            parts.append(mine.get(name, absent).flatten())
        values = torch.cat(parts).tolist()  # this is the step's one wait for the GPU
        vector = self.ranks.sum(torch.tensor(values, dtype=torch.float64))
        sums = vector.split([len(part) for part in parts])
        return {name: x.view(self._shapes[name]) for name, x in zip(names, sums, strict=True)}

    # A run is its weights, its optimizer state and a few counters. checkpoint.py sees the tensors
    # as boxes, each a name and a range of numbers.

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
        self.state = state
        self.skips = manifest["skips_in_a_row"]
        self.loader.go_on_from(manifest)

    def start(self, parent: Checkpoint | None = None) -> None:
        """Begin a new run. A branch takes everything from its parent's checkpoint, a fine-tune
        takes the weights, and any other run draws its weights from the seed."""
        cfg = self.cfg
        if parent and cfg.branch_from:
            self.resume(*parent)
            return
        if evaluates_at(cfg, 0):
            self.state.consumed_valid_samples = self.loader.n_validation
        if parent is None:
            self.model.initialize(cfg.seed, cfg.init_std)
            return
        path, manifest, _ = parent
        new = check_tensors(path, manifest, self.model, may_add=True)  # such as an adapter's
        if new:
            self.model.initialize(cfg.seed, cfg.init_std)
        weights = [box for box in self.boxes() if box.name.startswith(("model.", "buffer."))]
        checkpoint.load(path, manifest, [box for box in weights if box.name not in new])

    def n_held(self) -> int:
        """The parameters that this rank keeps between steps."""
        if self.mesh.shard_weights:
            return sum(len(share.weights) for share in self.data_parallel.shares)
        return sum(param.numel() for param in self.model.parameters())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    run_and_exit(lambda: train(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    main()
