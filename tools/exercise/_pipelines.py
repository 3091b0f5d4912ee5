"""The cases of schedules, first as lists and then in a real step."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import chain, product
from types import SimpleNamespace

import torch
from torch import Tensor

import parallel
from parallel import Action, Group, Schedule, Transfer
from tools._common import collectives, tensor_counter
from tools.exercise._judging import Wrong, backward, budget, case, expect, leaf, randn, trying
from tools.exercise._steps import expect_a_right_step, new_trainer

# Each is a number of stages and a number of micro-batches.
_SIZES = [(1, 2), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2), (3, 3), (5, 6), (4, 8), (3, 6)]
_Event = Action | Transfer

# --- Pictures ------------------------------------------------------------------------------------


def _short(event: _Event, with_chunk: bool = False) -> str:
    if isinstance(event, Transfer):
        return f"[{event.source}>{event.target} for {_short(event.needed_by, with_chunk)}]"
    if with_chunk:
        return f"{event.kind}{event.micro}/{event.chunk}"
    return f"{event.kind}{event.micro}"


def _as_lists(lists: Sequence[Sequence[_Event]], with_chunk: bool = False) -> str:
    lines = []
    for stage, events in enumerate(lists):
        lines.append(f"    stage {stage}: " + " ".join(_short(x, with_chunk) for x in events))
    if with_chunk:
        lines.append("    (F0/2 is the F of micro-batch 0 through chunk 2.)")
    return "\n".join(lines)


def _drawn(schedule: Schedule, ticks: dict[Action, range]) -> str:
    lines = []
    for stage, actions in enumerate(schedule):
        line = ""
        for action in actions:
            line += ".. " * (ticks[action].start - len(line) // 3)
            line += _short(action).ljust(3 * len(ticks[action]) - 1, "-") + " "
        lines.append(f"    stage {stage}: {line.rstrip()}")
    return "\n".join(lines)


# --- Schedules -----------------------------------------------------------------------------------


def _timed(name: str, kinds: str, pp: int, n_micro: int) -> tuple[Schedule, dict[Action, range]]:
    """The answer's schedule, which has to have each pass once, in an order that can run."""
    trying(f"{pp} stage(s) and {n_micro} micro-batch(es).")
    schedule = parallel.make_schedule(name, pp, n_micro)
    if len(schedule) != pp or not all(type(x) is Action for x in chain(*schedule)):
        raise Wrong(f"Expected {pp} list(s) of Action, one for each stage, and got {schedule}.")
    for stage, actions in enumerate(schedule):
        wanted = Counter(Action(*fields) for fields in product(kinds, [stage], range(n_micro)))
        for action in [*wanted, *actions]:
            if actions.count(action) != wanted[action]:
                raise Wrong(
                    f"Stage {stage} has {action} {actions.count(action)} times, and should have "
                    f"it {wanted[action]}.\n{_as_lists(schedule)}"
                )
    try:
        return schedule, parallel.timeline(schedule)
    except parallel.EditError as error:
        raise Wrong(f"{error}.\n{_as_lists(schedule)}".replace("; ", ";\n")) from None


def _expect_few_alive(name: str, kinds: str, limit: Callable[[int, int], int]) -> None:
    """A micro-batch is alive from its F to its last pass. `limit` is of `pp` and a stage."""
    for pp, n_micro in _SIZES:
        schedule, ticks = _timed(name, kinds, pp, n_micro)
        advice = f"{_drawn(schedule, ticks)}\nEach F keeps its activations until its {kinds[-1]}."
        for stage, actions in enumerate(schedule):
            alive = most = 0
            for action in actions:
                alive += (action.kind == "F") - (action.kind == kinds[-1])
                most = max(most, alive)
            budget("micro-batches alive on a stage", most, limit(pp, stage), advice)


def _expect_little_idling(name: str, kinds: str, pp: int, n_micro: int, most: int) -> str:
    schedule, ticks = _timed(name, kinds, pp, n_micro)
    picture = _drawn(schedule, ticks)
    idle = max(when.stop for when in ticks.values()) - 3 * n_micro
    advice = f"{picture}\nEach .. is a tick in which a stage has nothing to do."
    budget("idle ticks of a stage", idle, most, advice)
    return f"The timeline of {pp} stages and {n_micro} micro-batches:\n{picture}"


@case("1f1b", 1)
def check_1f1b_memory(_: Group) -> None:
    _expect_few_alive("1f1b", "FB", lambda pp, stage: pp - stage)


@case("1f1b", 1)
def check_1f1b_bubble(_: Group) -> str:
    for pp, n_micro in _SIZES:
        picture = _expect_little_idling("1f1b", "FB", pp, n_micro, most=3 * (pp - 1))
    return picture


@case("1f1b", 3)
def check_1f1b_step(_: Group) -> None:
    expect_a_right_step(new_trainer("--pp 3"))


@case("zero_bubble", 1)
def check_zero_bubble_memory(_: Group) -> None:
    _expect_few_alive("zero-bubble", "FBW", lambda pp, stage: pp)


@case("zero_bubble", 1)
def check_zero_bubble_bubble(_: Group) -> str:
    for pp, n_micro in _SIZES:
        if n_micro >= pp:
            picture = _expect_little_idling("zero-bubble", "FBW", pp, n_micro, most=pp - 1)
    return picture


def _try_split_backward(tokens: tuple[int, ...], transpose: bool) -> None:
    weight = leaf(randn(60, 50, seed=1))
    x = leaf(randn(*tokens, 50 if transpose else 60))
    y = x @ (weight.T if transpose else weight)
    dy = randn(*y.shape, seed=2)
    backward(y, dy)

    trying(f"x is {tuple(x.shape)}, W is (60, 50), and ctx.transpose is {transpose}.")
    postponed: list[Callable] = []
    terms: list[Tensor] = []
    bucket = SimpleNamespace(add=lambda _, term: terms.append(term))
    shard = SimpleNamespace(param=leaf(weight), postpone=postponed.append, bucket=bucket)
    shard.param.shard = shard
    my_x = leaf(x)
    y = parallel._SplitBackward.apply(my_x, shard.param, transpose)
    with tensor_counter.counting("cpu") as memory:
        backward(y, dy)
    expect("The gradient of x", my_x.grad, x.grad)
    if terms or shard.param.grad is not None:
        raise Wrong("The weight got its gradient in the B pass. Leave that to shard.postpone.")
    advice = "That is enough for the weight's gradient, whose matmul belongs in the W pass."
    budget("bytes that a B pass allocates", memory.peak, weight.nbytes - 1, advice)
    with torch.no_grad():
        for weight_pass in postponed:
            weight_pass()
    expect("What the W pass adds to the bucket", sum(terms), weight.grad)


@case("zero_bubble", 1)
def check_split_backward(_: Group) -> None:
    for tokens, transpose in product([(6,), (2, 3), (1, 2, 3)], [False, True]):
        _try_split_backward(tokens, transpose)


@case("zero_bubble", 3)
def check_zero_bubble_step(_: Group) -> None:
    expect_a_right_step(new_trainer("--pp 3 --schedule zero-bubble"))


# --- The order of sends and receives -------------------------------------------------------------


def _as_call(transfer: Transfer, stage: int, with_chunk: bool) -> collectives.Op:
    """The name of the action stands for the message's content."""
    content = _short(transfer.needed_by, with_chunk)
    where = f"for {content}"
    if stage == transfer.source:
        return collectives.Op("send", "pp", "", content, {transfer.target: 1}, {}, where=where)
    return collectives.Op("recv", "pp", "", content, {}, {transfer.source: 1}, where=where)


def _orders(schedule: Schedule, stage: int) -> dict[Transfer, list[_Event]]:
    """Each transfer of this stage and the action at this end of it, in the order that they need."""
    stage_of = parallel.placement(schedule)
    orders: dict[Transfer, list[_Event]] = {}
    for action in chain(*schedule):
        maker = parallel.waits_for(action, len(stage_of)) or action
        transfer = Transfer(stage_of[maker.chunk], stage_of[action.chunk], action)
        if transfer.source == stage != transfer.target:
            orders[transfer] = [maker, transfer]
        if transfer.target == stage != transfer.source:
            orders[transfer] = [transfer, action]
    return orders


def _programs(name: str, pp: int, n_micro: int, train: bool) -> tuple[Schedule, list[list[_Event]]]:
    """The actions that are to run, and the answer's lists for them, which must not hang."""
    trying(f"{name} with {pp} stage(s) and {n_micro} micro-batch(es), and train={train}.")
    whole = parallel.make_schedule(name, pp, n_micro, 2)
    programs = [list(parallel._program(whole, stage, train)) for stage in range(pp)]
    schedule = [[x for x in actions if train or x.kind == "F"] for actions in whole]
    with_chunk = len(parallel.placement(whole)) > pp
    shown = _as_lists(programs, with_chunk)

    records = []
    for stage, program in enumerate(programs):
        if [event for event in program if isinstance(event, Action)] != schedule[stage]:
            wanted = " ".join(_short(action, with_chunk) for action in schedule[stage])
            raise Wrong(f"Stage {stage}'s actions should be {wanted}.\n{shown}")
        orders = _orders(schedule, stage)
        transfers = [event for event in program if isinstance(event, Transfer)]
        for transfer in transfers:
            if transfer not in orders:
                raise Wrong(f"Stage {stage} has {transfer}.\nNo such input comes from or to it.")
        for order in orders.values():
            if [event for event in program if event in order] != order:
                first, second = (_short(event, with_chunk) for event in order)
                raise Wrong(f"Stage {stage} should have {first} and then {second}, once.\n{shown}")
        records.append([[_as_call(transfer, stage, with_chunk)] for transfer in transfers])
    if problem := collectives.replay(records):
        rule = "On NCCL a send blocks until it is received, and messages match by their order."
        raise Wrong(f"{problem}.\n{shown}\n{rule}".replace("; ", ";\n"))
    return schedule, programs


def _duration(programs: list[list[_Event]], ticks: dict[Action, range]) -> int:
    """In ticks, if a transfer takes no time but waits until both stages have come to it."""
    queues = [deque(program) for program in programs]
    clocks = [0] * len(programs)
    while any(queues):
        for stage, queue in enumerate(queues):
            event = queue[0] if queue else None
            if isinstance(event, Action):
                clocks[stage] += len(ticks[event])
                queue.popleft()
            elif event and queues[event.source][0] == queues[event.target][0]:
                now = max(clocks[event.source], clocks[event.target])
                for end in event.source, event.target:
                    clocks[end] = now
                    queues[end].popleft()
    return max(clocks)


@case("send_order", 1)
def check_training_order(_: Group) -> None:
    for (pp, n_micro), name in product(_SIZES, parallel.SCHEDULES):
        _programs(name, pp, n_micro, train=True)


@case("send_order", 1)
def check_evaluation_order(_: Group) -> None:
    for (pp, n_micro), name in product(_SIZES, parallel.SCHEDULES):
        _programs(name, pp, n_micro, train=False)


@case("send_order", 1)
def check_stages_work_at_once(_: Group) -> None:
    for train, name in product([True, False], parallel.SCHEDULES):
        schedule, programs = _programs(name, 4, 8, train)
        ticks = parallel.timeline(schedule)
        work = sum(len(ticks[action]) for action in schedule[0])
        advice = f"A stage works for {work} ticks. Follow the timeline, so that all work at once."
        budget("idle ticks of a stage", _duration(programs, ticks) - work, 1.5 * work, advice)


@case("send_order", 3)
def check_send_order_step(_: Group) -> None:
    expect_a_right_step(new_trainer("--pp 3 --n-layer 6 --schedule interleaved"))
