"""Settings that cannot be built are refused, each time with changes that work.

A rule knows only its own sizes, and fixing it can break another. So a rule merely suggests nearby
values, and a remedy is named only once all the rules have passed it.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from support.config.flags import Config, dashed, one_micro_batch
from support.errors import UsageError

_TRIES = 16  # values for each flag
_Changes = dict[str, Any]  # new values of Config's fields, and of "ranks"


class Freedom(NamedTuple):
    """What a remedy may change."""

    fixed: Collection[str] = ()
    most: Mapping[str, int] = {}
    ranks_as: str = "torchrun --nproc-per-node {}"


class _Problem(NamedTuple):
    cause: str
    values: dict[str, Iterable[Any]]  # to try for each flag, the nearest first


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def with_defaults(cfg: Config) -> Config:
    """Fill in the sizes whose defaults follow from other flags."""
    return dataclasses.replace(
        cfg,
        n_kv_head=cfg.n_kv_head or cfg.n_head,
        ffn_hidden=cfg.ffn_hidden or 32 * math.ceil(cfg.n_embd / 12),
        virtual_stages=cfg.virtual_stages or (2 if cfg.schedule == "interleaved" else 1),
    )


def _rules(cfg: Config, ranks: int) -> Iterator[_Problem | None]:
    """One entry for each rule, which may take for granted that those before it hold. Each can be
    fixed without breaking an earlier one."""
    size = vars(with_defaults(cfg)) | {"ranks": ranks}

    def shown(names: Iterable[str]) -> str:
        return " x ".join(f"{dashed(name)} {size[name]}" for name in names)

    def smaller_divisors(name: str, total: int) -> Iterator[int]:
        yield from [d for d in reversed(divisors(total)) if d < size[name]][:_TRIES]
        yield 1

    def multiples(name: str, n: int) -> Iterator[int]:
        below = size[name] // n
        yield from (n * k for k in range(below + 1, below + _TRIES))
        yield from (n * k for k in range(below, max(0, below - _TRIES), -1))

    def divides(parts: list[str], whole: str, times: int = 1, why: str = "") -> _Problem | None:
        n = times * math.prod(size[name] for name in parts)
        if size[whole] % n == 0:
            return None
        values: dict[str, Iterable] = {name: smaller_divisors(name, size[whole]) for name in parts}
        factors = " x ".join(filter(None, [why, shown(name for name in parts if size[name] > 1)]))
        total = f"the number of ranks ({ranks})" if whole == "ranks" else shown([whole])
        return _Problem(f"{factors} does not divide {total}", values | {whole: multiples(whole, n)})

    def at_most(parts: list[str], whole: str) -> _Problem | None:
        n = math.prod(size[name] for name in parts)
        if n <= size[whole]:
            return None
        values: dict[str, Iterable] = {}
        for name in parts:
            largest = max(1, size[whole] * size[name] // n)
            values[name] = [*range(largest, 0, -1)[:_TRIES], 1]
        factors = shown(name for name in parts if size[name] > 1)
        return _Problem(f"{factors} exceeds {shown([whole])}", values | {whole: _from(n)})

    def unless(holds: Any, cause: str, **values: Iterable[Any]) -> _Problem | None:
        return None if holds else _Problem(cause, values)

    # The model.
    yield None if cfg.head_dim else divides(["n_head"], "n_embd")
    width = cfg.head_dim or cfg.n_embd // cfg.n_head
    wider = {"head_dim": [width + 1]}
    yield unless(
        width % 2 == 0,
        f"rotary positions need an even head width, not {width}",
        **(wider if cfg.head_dim else {"n_embd": multiples("n_embd", 2 * cfg.n_head)} | wider),
    )
    yield divides(["n_kv_head"], "n_head")
    yield at_most(["moe_top_k"], "n_expert") if cfg.n_expert else None
    yield at_most(["moe_every"], "n_layer") if cfg.n_expert else None

    # The layout.
    yield divides(["tp", "cp", "pp"], "ranks")
    yield divides(["tp"], "n_head")
    yield divides(["tp"], "n_kv_head")
    yield divides(["tp"], "ffn_hidden") if not cfg.n_expert or cfg.moe_every > 1 else None
    yield at_most(["tp"], "vocab_size")
    yield divides(["cp"], "seq_len", 2, "2") if cfg.cp > 1 else None
    yield divides(["tp", "cp"], "seq_len")
    yield unless(
        size["virtual_stages"] == 1
        or one_micro_batch(cfg.schedule, 1, 2) != one_micro_batch(cfg.schedule, 1, 1),
        f"{shown(['virtual_stages'])} is not for --schedule {cfg.schedule}",
        schedule=["interleaved"],
        virtual_stages=[1],
    )
    yield at_most(["pp", "virtual_stages"], "n_layer")
    n_chunks = len(with_defaults(cfg).stage_of)  # more than that product only in an edited schedule
    yield unless(
        n_chunks <= cfg.n_layer,
        f"the {n_chunks} chunks of --schedule {cfg.schedule} exceed {shown(['n_layer'])}",
        pp=smaller_divisors("pp", ranks),
        n_layer=_from(n_chunks),
    )
    for name in "ep", "etp":
        yield unless(
            size[name] == 1 or cfg.n_expert,
            f"{shown([name])} splits experts, and the model has none",
            n_expert=_from(2 * cfg.ep),
            **{name: [1]},
        )
    yield divides(["ep"], "n_expert")
    yield divides(["etp"], "ffn_hidden")
    yield divides(["ep", "etp", "pp"], "ranks")
    yield divides(["optimizer_instances", "tp", "pp"], "ranks")

    # The batch, and the learning rate.
    yield divides(["micro_batch_size"], "global_batch_size") if cfg.micro_batch_size else None
    decay, room = cfg.decay_steps or 0, max(0, cfg.steps - cfg.warmup_steps)
    yield unless(
        not decay or cfg.lr_schedule == "wsd",
        f"--decay-steps is not for --lr-schedule {cfg.lr_schedule}",
        lr_schedule=["wsd"],
    )
    yield unless(
        decay <= room or cfg.steps == 0,
        f"--decay-steps {decay} is longer than the {room} steps after the warm-up",
        decay_steps=[room] if room else [],
        steps=[cfg.warmup_steps + decay],
    )


def _from(n: int) -> range:
    return range(n, n + _TRIES)


def can_be_built(cfg: Config, ranks: int) -> bool:
    return not any(_rules(cfg, ranks))


class _Search(NamedTuple):
    cfg: Config
    ranks: int
    freedom: Freedom

    def first_problem(self, changes: _Changes) -> tuple[float, _Problem | None]:
        """How many rules hold after `changes`, and the first that does not."""
        flags = {name: value for name, value in changes.items() if name != "ranks"}
        cfg = dataclasses.replace(self.cfg, **flags)
        if refusal := past_limits(cfg):
            return -1, _Problem(refusal, {})
        for number, problem in enumerate(_rules(cfg, changes.get("ranks", self.ranks))):
            if problem:
                return number, problem
        return math.inf, None

    def steps(self, changes: _Changes) -> list[_Changes]:
        """For each flag of the first problem, its nearest value that fixes everything, or else
        the nearest that fixes this problem."""
        reached, problem = self.first_problem(changes)
        steps = []
        for name, values in problem.values.items() if problem else []:
            if name in self.freedom.fixed:
                continue
            if name in self.freedom.most:
                values = [value for value in values if value <= self.freedom.most[name]]
            tried = (changes | {name: value} for value in values)
            better = [step for step in tried if self.first_problem(step)[0] > reached]
            steps += [min(better, key=self.has_problem)] if better else []
        return steps

    def has_problem(self, changes: _Changes) -> bool:
        return self.first_problem(changes)[1] is not None

    def remedies(self) -> list[_Changes]:
        found = []
        for changes in self.steps({}):
            while steps := self.steps(changes):
                changes = min(steps, key=self.has_problem)
            if not self.has_problem(changes) and changes not in found:
                found.append(changes)
        return sorted(found, key=len)


def check_settings(cfg: Config, ranks: int, *freedoms: Freedom) -> None:
    """Refuse what cannot be built. The remedies come from the first of `freedoms` that has any."""
    _, problem = _Search(cfg, ranks, Freedom()).first_problem({})
    if problem is None:
        return
    for freedom in freedoms or [Freedom()]:
        if remedies := _Search(cfg, ranks, freedom).remedies():
            spelled = (_spell(changes, freedom) for changes in itertools.islice(remedies, 3))
            raise UsageError(f"{problem.cause}: use {', or '.join(spelled)}")
    raise UsageError(problem.cause)


def _spell(changes: _Changes, freedom: Freedom) -> str:
    flags = " ".join(f"{dashed(name)} {changes[name]}" for name in changes if name != "ranks")
    ranks = freedom.ranks_as.format(changes["ranks"]) if "ranks" in changes else ""
    return " with ".join(filter(None, [ranks, flags]))


LIMITS = {
    "n_layer": 2**11,
    "n_embd": 2**20,
    "n_head": 2**14,
    "n_kv_head": 2**14,
    "head_dim": 2**14,
    "ffn_hidden": 2**24,
    "vocab_size": 2**26,
    "n_expert": 2**13,
    "seq_len": 2**24,
    "global_batch_size": 2**32,
}
EXPERTS = 2**17  # in all layers together: start-up builds each one


def past_limits(cfg: Config) -> str | None:
    """The refusal of a run that is too large for any machine."""
    for name, limit in LIMITS.items():
        if (value := getattr(cfg, name) or 0) > limit:
            return f"{dashed(name)} {value} is past the limit of {limit:,}: lower it"
    if (experts := cfg.n_layer // cfg.moe_every * cfg.n_expert) > EXPERTS:
        return (
            f"{experts:,} experts in all layers are past the limit of {EXPERTS:,}: lower "
            "--n-expert or --n-layer, or raise --moe-every"
        )
    return None
