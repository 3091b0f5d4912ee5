"""The exercises, in the tour's order. Each has its text in tasks/, and its cases in a module."""

from pathlib import Path

from tools.exercise import _from_nothing, _layers, _pipelines, _replicas, _saving  # noqa: F401
from tools.exercise._judging import CASES

SOLUTIONS = "tools.exercise._solutions"  # of the exercises that are not cut from the book


class Exercise:
    def __init__(self, name: str, write: str, helpers: str = "", taken_out: str = "") -> None:
        """The last three are lists of `module:name`, with spaces between them."""
        self.name = name
        self.functions = write.split()  # which the student writes
        self.helpers = helpers.split()  # which only the book's answer has
        # None of these may be called, since each would do the student's work.
        self.taken_out = self.functions + taken_out.split()
        self.cases = CASES[name]
        self.is_from_nothing = write.startswith(SOLUTIONS)  # it has nothing of the book

        text = Path(__file__).with_name("tasks").joinpath(f"{name}.txt").read_text("utf-8")
        self.task, self.hint = text.strip().split("\n\nHint: ")
        self.title = self.task.partition(".\n")[0]
        self.question = self.task.partition("\n\nQuestion: ")[2]

    def file_in(self, folder: Path) -> Path:
        return folder / f"{self.name}.py"


_ALL = [
    Exercise(
        "data_parallel",
        f"{SOLUTIONS}:join_group {SOLUTIONS}:Replica.__init__ {SOLUTIONS}:Replica.backward",
        helpers=f"{SOLUTIONS}:Replica._take_grad {SOLUTIONS}:Replica._start_sum",
    ),
    Exercise("loss", "train:Trainer._count model:Batch.add_loss"),
    Exercise(
        "collectives",
        "parallel:all_gather parallel:reduce_scatter",
        helpers="parallel:_Collective parallel:_gather parallel:_scatter",
        taken_out="""parallel:_Collective.apply parallel:_gather parallel:_scatter
        torch.distributed.nn.functional:all_gather torch.distributed.nn.functional:reduce_scatter
        torch.distributed.nn.functional:all_reduce torch.distributed.nn.functional:broadcast
        torch.distributed.nn.functional:all_to_all torch.distributed.nn.functional:gather
        torch.distributed.nn.functional:reduce torch.distributed.nn.functional:scatter
        torch.distributed.nn.functional:all_to_all_single
        torch.distributed.nn.functional:_all_gather_base""",
    ),
    Exercise(
        "feed_forward",
        """parallel:column_linear parallel:row_linear
        model:SwiGLU.activation model:SwiGLU.forward model:FeedForward.forward""",
    ),
    Exercise(
        "vocab_loss", "parallel:softmax_stats parallel:merge_stats parallel:vocab_parallel_stats"
    ),
    Exercise("pipeline", f"{SOLUTIONS}:run_stage", helpers=f"{SOLUTIONS}:_exchange"),
    Exercise("1f1b", "parallel:make_schedule"),
    Exercise("zero_bubble", "parallel:_add_weight_passes parallel:_SplitBackward.backward"),
    Exercise("send_order", "parallel:_program"),
    Exercise("experts", "parallel:visit_experts"),
    Exercise("context", "parallel:zigzag parallel:context_parallel_attention"),
    Exercise("mesh", "parallel:lay_out parallel:my_group"),
    Exercise(
        "gradient_sums",
        """parallel:DataParallel.after_backward parallel:DataParallel.finish_sums
        parallel:Bucket.start_sum_over_copies""",
    ),
    Exercise(
        "zero1",
        """parallel:DataParallel.squared_norm parallel:DataParallel.clip
        parallel:Bucket._share_of parallel:Bucket.squares""",
    ),
    Exercise(
        "zero3",
        "parallel:DataParallel.weights_of parallel:Bucket.start_gather parallel:Bucket.release",
    ),
    Exercise("commit", "checkpoint:_commit"),
    Exercise("resharding", "checkpoint:load"),
    Exercise(
        "emergency",
        """checkpoint:Ranks.vote checkpoint:Emergency.__init__ checkpoint:Emergency.declare
        checkpoint:Checkpointer.emergency_save""",
    ),
]
COURSE = {exercise.name: exercise for exercise in _ALL}


def parts_of(name: str) -> tuple[str, str, str]:
    """The module, the class (or "") and the last word of a name such as `model:Batch.add_loss`."""
    module, path = name.split(":")
    kind, _, word = path.rpartition(".")
    return module, kind, word
