"""The defaults that follow from other settings, and the settings that cannot be built."""

import dataclasses
import math
from collections.abc import Iterator

from checkpoint import Json
from parallel import make_schedule
from support.config import Config, dashed


def fill_in(cfg: Config) -> Config:
    """The same settings, with the defaults that follow from other flags."""
    lr = cfg.lr
    if lr is None:
        lr = 1e-4 if cfg.init_from else 3e-3
    defaults: Json = {
        "n_kv_head": cfg.n_head,
        # This is 8/3 of the width, rounded up to a multiple of 32.
        "ffn_hidden": 32 * math.ceil(cfg.n_embd / 12),
        "init_std": (3 * cfg.n_embd) ** -0.5,
        "moe_norm_gates": cfg.moe_top_k > 1,  # a lone gate that is always 1 would get no gradient
        "lr": lr,
        "min_lr": lr / 10,
        "warmup_steps": min(50, cfg.steps // 10),
        "virtual_stages": 2 if cfg.schedule == "interleaved" else 1,
    }
    missing = {name: value for name, value in defaults.items() if getattr(cfg, name) is None}
    return dataclasses.replace(cfg, **missing)


def default_micro_batch(cfg: Config, world: int) -> int:
    """The default --micro-batch-size: the largest size that sits well in a CPU's cache or on a GPU,
    leaves enough micro-batches to fill a pipeline, and wastes little when the batch is dealt
    out."""
    batch = cfg.global_batch_size
    dp = 1 if cfg.bitwise else cfg.dp(world)  # under --bitwise it is the same on any ranks
    mine = math.ceil(batch / dp)
    if cfg.bitwise:
        most = batch // 8  # which leaves something to deal out
    elif cfg.pp > 1:
        most = mine // (2 * cfg.pp)
    else:
        most = mine
    most_tokens = 16384 if cfg.device == "cuda" else 2048
    # An uneven split is filled up with dummies, which may add 5% to the sequences of a replica.
    allowed = mine * 1.05 if batch % dp else mine
    for size in range(min(most, most_tokens // cfg.seq_len), 0, -1):
        with_dummies = math.ceil(batch / size / dp) * size
        if batch % size == 0 and with_dummies <= allowed:
            return size
    return 1


def problems(cfg: Config, world: int) -> Iterator[str]:
    """The reasons why filled-in settings cannot be built. Take only the first reason, because each
    rule assumes that the rules before it hold."""
    if cfg.n_layer // cfg.moe_every * cfg.n_expert > 2**17:  # start-up builds every one
        yield f"all layers' experts are past the limit of {2**17:,}: lower --n-expert"
    if cfg.ep * cfg.etp > 1 and not cfg.n_expert:
        yield "--ep and --etp split experts, and the model has none: give --n-expert"
    yield from _uneven_splits(cfg, world)
    yield from _of_the_model(cfg)
    yield from _of_the_pipeline(cfg)
    yield from _of_the_learning_rate(cfg)


def _uneven_splits(cfg: Config, world: int) -> Iterator[str]:
    def divides(*names: str, whole: str | None) -> Iterator[str]:
        """Yield a problem unless the product of the flags `names` divides the flag `whole` or, if
        `whole` is None, the number of ranks."""
        factors = {dashed(name): getattr(cfg, name) for name in names}
        product = math.prod(factors.values())
        size = getattr(cfg, whole) if whole else world
        if size % product:
            parts = " x ".join(f"{flag} {value}" for flag, value in factors.items() if value > 1)
            what = dashed(whole) if whole else "the number of ranks that torchrun starts"
            yield (
                f"{parts} does not divide {what} ({size}): choose a divisor of that, or make it "
                f"a multiple of {product}"
            )

    if not cfg.head_dim:
        yield from divides("n_head", whole="n_embd")
    yield from divides("n_kv_head", whole="n_head")
    yield from divides("tp", "cp", "pp", whole=None)
    yield from divides("tp", whole="n_head")
    yield from divides("tp", whole="n_kv_head")
    yield from divides("tp", "cp", whole="seq_len")
    yield from divides("ep", whole="n_expert")
    yield from divides("etp", whole="ffn_hidden")
    if not cfg.n_expert or cfg.moe_every > 1:  # some blocks have no experts
        yield from divides("tp", whole="ffn_hidden")
    yield from divides("ep", "etp", "pp", whole=None)
    yield from divides("optimizer_instances", "tp", "pp", whole=None)
    if cfg.micro_batch_size:
        yield from divides("micro_batch_size", whole="global_batch_size")


def _of_the_model(cfg: Config) -> Iterator[str]:
    if (cfg.head_dim or cfg.n_embd // cfg.n_head) % 2:
        yield "rotary positions need an even head width: give an even --head-dim"
    if cfg.cp > 1 and cfg.seq_len % (2 * cfg.cp):
        yield f"--cp cuts a sequence into {2 * cfg.cp} pieces: make --seq-len a multiple of that"
    if cfg.vocab_size and cfg.tp > cfg.vocab_size:
        yield f"--tp {cfg.tp} exceeds the vocabulary: use --vocab-size {cfg.tp}"
    if cfg.n_expert and cfg.moe_top_k > cfg.n_expert:
        yield f"--moe-top-k exceeds --n-expert: use --moe-top-k {cfg.n_expert}"
    if cfg.n_expert and cfg.moe_every > cfg.n_layer:
        yield f"--moe-every exceeds --n-layer: use --moe-every {cfg.n_layer}"


def _of_the_pipeline(cfg: Config) -> Iterator[str]:
    # A schedule of the user's own may use virtual stages too. To find out, build a tiny schedule
    # with two virtual stages and with the default, and compare the results.
    ignores_virtual = make_schedule(cfg.schedule, 1, 1, 2) == make_schedule(cfg.schedule, 1, 1)
    if cfg.virtual_stages > 1 and ignores_virtual:
        yield f"--virtual-stages is not for --schedule {cfg.schedule}: use --schedule interleaved"
    n_chunks = cfg.pp * cfg.virtual_stages
    if n_chunks <= cfg.n_layer:  # so it is small enough to build the schedule, which may have more
        n_chunks = len(cfg.stage_of)
    if n_chunks > cfg.n_layer:
        yield (
            f"the pipeline has {n_chunks} chunks, and each needs a layer: lower --pp, or raise "
            "--n-layer"
        )


def _of_the_learning_rate(cfg: Config) -> Iterator[str]:
    if cfg.decay_steps:
        if cfg.lr_schedule != "wsd":
            yield f"--decay-steps is not for --lr-schedule {cfg.lr_schedule}: use --lr-schedule wsd"
        needed = cfg.warmup_steps + cfg.decay_steps
        if 0 < cfg.steps < needed:
            yield f"--decay-steps and the warm-up take {needed} steps: lower them, or raise --steps"
    if cfg.lr < cfg.min_lr and cfg.lr_schedule != "constant":
        yield f"--min-lr {cfg.min_lr:g} is above --lr: use --min-lr {cfg.lr / 10:g}"
