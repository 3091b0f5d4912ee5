"""The exercises, in the tour's order. Each has a text in tasks/, and a check."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from parallel import Group
from tools.exercise import _layers, _pipelines, _replicas, _saving


class Exercise(NamedTuple):
    name: str
    check: Callable[[Group], Iterator[str]]  # on every rank. It yields what a pass prints
    worlds: tuple[int, ...]  # the numbers of ranks to check on, one after the other
    functions: list[str]  # to write, by their names in the book
    helpers: list[str]  # of the book's answer alone
    title: str
    task: str
    hint: str


def _exercise(check: Callable, worlds: tuple[int, ...], write: str, helpers: str = "") -> Exercise:
    """In `write`, a name without its module is of the module before it."""
    name, names, module = check.__name__.removeprefix("check_"), [], ""
    for word in write.split():
        module = word.removesuffix(":") if word.endswith(":") else module
        names += [] if word.endswith(":") else [f"{module}.{word}"]
    text = Path(__file__).with_name("tasks").joinpath(f"{name}.txt").read_text(encoding="utf-8")
    task, hint = map(str.strip, text.split("\nHint: "))
    own = [f"{module}.{word}" for word in helpers.split()]
    return Exercise(name, check, worlds, names, own, task.splitlines()[0].rstrip("."), task, hint)


_LINEAR = "parallel: column_linear row_linear"
_SUMS = "DataParallel.after_backward DataParallel.finish_sums Bucket.start_sum_over_copies"
_SHARES = "DataParallel.squared_norm DataParallel.clip Bucket._share_of Bucket.squares"
_GATHERS = "DataParallel.weights_of Bucket.start_gather Bucket.release"
_STOPS = "Ranks.vote Emergency.__init__ Emergency.declare Checkpointer.emergency_save"
_PAIR, _MIRRORS = "parallel: all_gather reduce_scatter", "_Collective _gather _scatter"
_SWIGLU = "model: SwiGLU.activation SwiGLU.forward FeedForward.forward"
_STATS = "parallel: softmax_stats merge_stats vocab_parallel_stats"
_SPLIT = "parallel: _add_weight_passes _SplitBackward.backward"
_ALL = [
    _exercise(_replicas.check_loss, (1, 3, 4), "train: Trainer._count model: Batch.add_loss"),
    _exercise(_layers.check_collectives, (1, 3), _PAIR, _MIRRORS),
    _exercise(_layers.check_feed_forward, (1, 2, 3), f"{_LINEAR} {_SWIGLU}"),
    _exercise(_layers.check_vocab_loss, (1, 2, 3), _STATS),
    _exercise(_pipelines.check_1f1b, (1, 3), "parallel: make_schedule"),
    _exercise(_pipelines.check_zero_bubble, (1, 3), _SPLIT),
    _exercise(_pipelines.check_send_order, (1, 3), "parallel: _program"),
    _exercise(_layers.check_experts, (1, 2, 3), "parallel: visit_experts"),
    _exercise(_layers.check_context, (1, 2, 3), "parallel: zigzag context_parallel_attention"),
    _exercise(_replicas.check_mesh, (1, 4), "parallel: lay_out my_group"),
    _exercise(_replicas.check_gradient_sums, (1, 2, 3), f"parallel: {_SUMS}"),
    _exercise(_replicas.check_zero1, (1, 3, 4), f"parallel: {_SHARES}"),
    _exercise(_replicas.check_zero3, (3,), f"parallel: {_GATHERS}"),
    _exercise(_saving.check_commit, (1,), "checkpoint: _commit"),
    _exercise(_saving.check_resharding, (1,), "checkpoint: load"),
    _exercise(_saving.check_emergency, (3,), f"checkpoint: {_STOPS}"),
]
COURSE = {exercise.name: exercise for exercise in _ALL}
