"""The checks of schedules, first as lists and then in a real step."""

import itertools
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

import parallel
from parallel import Action, Group, Schedule, Transfer
from tools._common import collectives, tensor_counter
from tools.exercise import _steps
from tools.exercise._judging import Wrong, backward, budget, expect, leaf, random, trying

# Each is a number of stages and a number of micro-batches.
_SIZES = [(1, 2), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2), (3, 3), (5, 6), (4, 8), (3, 6)]


def _short(event: Any) -> str:
    if isinstance(event, Transfer):
        return f"[{event.source}>{event.target} for {_short(event.needed_by)}]"
    return f"{event.kind}{event.micro}"


def _as_lists(lists: list) -> str:
    return "\n".join(f"    stage {n}: {' '.join(map(_short, its))}" for n, its in enumerate(lists))


def _drawn(schedule: Schedule, ticks: dict[Action, range]) -> str:
    rows = [[".. "] * max(when.stop for when in ticks.values()) for _ in schedule]
    for row, actions in zip(rows, schedule, strict=True):
        for action, when in ((action, ticks[action]) for action in actions):
            cell = _short(action).ljust(3 * len(when) - 1, "-") + " "
            row[when.start : when.stop] = [cell] + [""] * (len(when) - 1)
    return "\n".join(f"    stage {n}: {''.join(row).rstrip()}" for n, row in enumerate(rows))


def _judge(name: str, kinds: str, pp: int, n_micro: int) -> Iterator[str]:
    """The budgets are the papers'. A micro-batch is alive from its F to its last pass."""
    trying(f"{pp} stage(s) and {n_micro} micro-batch(es).")
    schedule = parallel.make_schedule(name, pp, n_micro)
    if len(schedule) != pp or not all(type(x) is Action for its in schedule for x in its):
        raise Wrong(f"Expected {pp} list(s) of Action, one for each stage, and got {schedule}.")
    for stage, actions in enumerate(schedule):
        wanted = Counter(Action(kind, stage, micro) for kind in kinds for micro in range(n_micro))
        for action in (wanted - Counter(actions)) + (Counter(actions) - wanted):
            problem = f"Stage {stage} has {action} {actions.count(action)} times"
            raise Wrong(f"{problem}, and should have it {wanted[action]}.\n{_as_lists(schedule)}")
    try:
        picture = _drawn(schedule, ticks := parallel.timeline(schedule))
    except parallel.EditError as error:
        raise Wrong(f"{error}.\n{_as_lists(schedule)}".replace("; ", ";\n")) from None

    for stage, actions in reversed(list(enumerate(schedule))):
        alive = max(itertools.accumulate((x.kind == "F") - (x.kind == kinds[-1]) for x in actions))
        advice = f"{picture}\nEach F keeps its activations until its {kinds[-1]}."
        most = min(n_micro, pp if "W" in kinds else pp - stage)
        line = budget(f"micro-batches alive on stage {stage}", alive, most, advice)
    if n_micro >= pp or "W" not in kinds:
        idle = max(when.stop for when in ticks.values()) - 3 * n_micro
        advice = f"{picture}\nEach .. is a tick in which a stage has nothing to do."
        yield budget("idle ticks of a stage", idle, (pp - 1) * (1 if "W" in kinds else 3), advice)
    yield line
    yield f"the timeline: {pp} stages and {n_micro} micro-batches\n{picture}"


def check_1f1b(me: Group) -> Iterator[str]:
    for pp, n_micro in _SIZES if me.size == 1 else []:
        yield from _judge("1f1b", "FB", pp, n_micro)
    yield from [_steps.expect_a_right_step(f"--pp {me.size}")] if me.size > 1 else []


def _judge_split_backward(transpose: bool) -> Iterator[str]:
    trying(f"y = x @ weight{'.T' * transpose}, with 2 x 3 tokens and a (60, 50) weight.")
    x, weight = random(2, 3, 50 if transpose else 60), random(60, 50, seed=1)
    later, added = list[Any](), list[Any]()
    plain_x, plain_weight = leaf(x), leaf(weight)
    y = plain_x @ (plain_weight.T if transpose else plain_weight)
    backward(y, dy := random(*y.shape, seed=2))

    bucket = types.SimpleNamespace(add=lambda _, term: added.append(term))
    shard = types.SimpleNamespace(param=leaf(weight), postpone=later.append, bucket=bucket)
    shard.param.shard = shard
    y = parallel._SplitBackward.apply(x := leaf(x), shard.param, transpose)
    with tensor_counter.counting("cpu") as memory:
        backward(y, dy)
    expect("The gradient of x", x.grad, plain_x.grad)
    if added or shard.param.grad is not None:
        raise Wrong("The weight got its gradient in the B pass. Leave that to shard.postpone.")
    advice = "That is enough for the weight's gradient, whose matmul belongs in the W pass."
    yield budget("bytes that a B pass allocates", memory.peak, weight.nbytes - 1, advice)
    with torch.no_grad():
        for weight_pass in later:
            weight_pass()
    total = sum(added) if added else None
    expect("What the W pass adds to the bucket", total, plain_weight.grad)


def check_zero_bubble(me: Group) -> Iterator[str]:
    if me.size > 1:
        yield _steps.expect_a_right_step(f"--pp {me.size} --schedule zero-bubble")
        return
    for pp, n_micro in _SIZES:
        yield from _judge("zero-bubble", "FBW", pp, n_micro)
    yield from itertools.chain(_judge_split_backward(False), _judge_split_backward(True))


def _judge_program(schedule: Schedule, train: bool) -> None:
    stage_of = parallel.placement(schedule)
    programs = [list(parallel._program(schedule, stage, train)) for stage in range(len(schedule))]
    wanted = [[x for x in actions if train or x.kind == "F"] for actions in schedule]
    shown, records = _as_lists(programs), []
    for stage, program in enumerate(programs):
        if [event for event in program if isinstance(event, Action)] != wanted[stage]:
            raise Wrong(f"Stage {stage}'s actions should be\n{_as_lists(wanted)}\nand are\n{shown}")
        orders = {}  # for each transfer of this stage, what has to come before what
        for action in itertools.chain(*wanted):
            maker = parallel.waits_for(action, len(stage_of)) or action
            move = Transfer(stage_of[maker.chunk], stage_of[action.chunk], action)
            if move.source != move.target and stage in move[:2]:
                orders[move] = [maker, move] if stage == move.source else [move, action]
        own = [event for event in program if isinstance(event, Transfer)]
        for stray in (move for move in own if move not in orders):
            raise Wrong(f"Stage {stage} has {stray}.\nNo such input comes from or goes to it.")
        for order in (x for x in orders.values() if [*filter(x.__contains__, program)] != x):
            rule = " and then ".join(map(_short, order))
            raise Wrong(f"Stage {stage} should have {rule}, once each.\n{shown}")
        records.append([[_as_call(transfer, stage)] for transfer in own])
    if problem := collectives.replay(records):
        rule = "On NCCL a send blocks until it is received, and messages match by their order."
        raise Wrong(f"{problem}.\n{shown}\n{rule}".replace("; ", ";\n"))


def _as_call(transfer: Transfer, stage: int) -> collectives.Op:
    """The name of the action stands for the message's content."""
    is_sent, what = stage == transfer.source, _short(transfer.needed_by)
    sizes = ({transfer.target: 1}, {}) if is_sent else ({}, {transfer.source: 1})
    content = f"{what} of chunk {transfer.needed_by.chunk}"
    return collectives.Op(("recv", "send")[is_sent], "pp", "", content, *sizes, "", f"for {what}")


def check_send_order(me: Group) -> Iterator[str]:
    if me.size > 1:
        yield _steps.expect_a_right_step(f"--pp {me.size} --n-layer 6 --schedule interleaved")
        return
    cases = list(itertools.product(_SIZES, parallel.SCHEDULES, (True, False)))
    for (pp, n_micro), name, train in cases:
        trying(f"{name} with {pp} stage(s) and {n_micro} micro-batch(es), and train={train}.")
        _judge_program(parallel.make_schedule(name, pp, n_micro, 2), train)
    yield f"deadlocks under NCCL's rules: 0 in {len(cases)} schedules"
