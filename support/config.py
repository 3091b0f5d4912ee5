"""The flags: what can be asked for, and what cannot be built."""

import argparse
import dataclasses
import difflib
import math
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast, get_args

from model import ModelConfig
from parallel import SCHEDULES, make_schedule, placement
from support import VERSION, UsageError
from support.token_files import decode


def _flag(default: Any, text: str, least: float = 0, most: float = 2**62, group: str = "") -> Any:
    """A tuple has the choices, with the default first. Past the model's limits, start-up itself
    would take long."""
    first = default[0] if isinstance(default, tuple) else default
    return dataclasses.field(default=first, metadata=locals())


@dataclasses.dataclass(kw_only=True)
class Config:
    """One field for each flag and TOML key. Where the default is None and the type is not optional,
    `run_record.resolve` fills the value in."""

    data: str | None = _flag(None, "text or tokens (default: Python's source code)", group="data")
    mix: str | None = _flag(None, "in place of --data: several sources, as prose=70,code=30")
    val_data: str | None = _flag(None, "default: those of --data, or the last 10% of each file")
    vocab_size: int = _flag(None, "rows of the embedding (default: the tokenizer's)", 1, 2**26)
    token_dtype: str | None = _flag((None, "uint16", "uint32"), "of token files without a header")
    mask_documents: bool = _flag(False, "attention does not cross the data's end-of-text token")

    n_layer: int = _flag(4, "transformer blocks", 1, 2**11, group="model")
    n_head: int = _flag(4, "query heads", 1, 2**14)
    n_kv_head: int = _flag(None, "key and value heads (default: --n-head)", 1, 2**14)
    n_embd: int = _flag(128, "model width", 1, 2**20)
    ffn_hidden: int = _flag(None, "feed-forward width (default: 8/3 x --n-embd)", 1, 2**24)
    seq_len: int = _flag(64, "context length, in tokens", 1, 2**24)
    tie_embeddings: bool = _flag(False, "share the weights of the embedding and the output head")
    dropout: float = _flag(0.0, "dropout on the residual branches", most=0.999999)
    init_std: float = _flag(None, "standard deviation of new weights (default: 1/sqrt(3 x width))")
    head_dim: int | None = _flag(None, "a head's width (default: --n-embd / --n-head)", 1, 2**14)
    qk_norm: bool = _flag(False, "apply RMSNorm to each head's queries and keys")
    qkv_bias: bool = _flag(False, "biases on queries, keys and values")
    rope_theta: float = _flag(10000.0, "base of the rotary positions (RoPE)", 1)

    n_expert: int = _flag(0, "experts in a layer; 0 is a dense model", 0, 2**13, group="experts")
    moe_top_k: int = _flag(2, "experts that each token is routed to", 1)
    moe_every: int = _flag(1, "only every Nth block has experts", 1)
    moe_aux_coef: float = _flag(0.01, "weight of the load-balancing loss, unless an import has one")
    moe_norm_gates: bool = _flag(None, "scale a token's gates to sum to 1 (default: if top-k > 1)")

    steps: int = _flag(600, "optimizer steps in the whole run", group="batch")
    epochs: float | None = _flag(None, "in place of --steps: passes over the data", most=1e9)
    global_batch_size: int = _flag(16, "sequences in a step", 1, 2**32)
    micro_batch_size: int = _flag(None, "sequences in one forward pass; gradients accumulate", 1)
    seed: int = _flag(0, "seed of the weights, the data order and dropout")

    optimizer: str = _flag(("adamw", "muon"), "muon is for the blocks' matrices", group="update")
    lr: float = _flag(None, "peak learning rate (default: 3e-3, and with --init-from 1e-4)")
    min_lr: float = _flag(None, "learning rate at the last step (default: --lr / 10)")
    warmup_steps: int = _flag(None, "of linear warm-up (default: 50, or a tenth of a shorter run)")
    lr_schedule: str = _flag(("cosine", "wsd", "constant"), "wsd is warm-up, stable, linear decay")
    decay_steps: int | None = _flag(None, "of wsd (default: 40% of the steps after the warm-up)", 1)
    beta1: float = _flag(0.9, "AdamW's first moment, and Muon's momentum", most=0.999999)
    beta2: float = _flag(0.95, "AdamW's second moment", most=0.999999)
    weight_decay: float = _flag(0.1, "weight decay, on matrices only")
    grad_clip: float = _flag(1.0, "largest global gradient norm; 0 is no clipping")

    tp: int = _flag(1, "tensor parallelism: ranks that split each matrix", 1, group="layout")
    cp: int = _flag(1, "context parallelism: ranks that split each sequence", 1)
    pp: int = _flag(1, "pipeline parallelism: stages that split the layers", 1)
    ep: int = _flag(1, "expert parallelism: ranks that split the experts", 1)
    etp: int = _flag(1, "expert tensor parallelism: ranks that split each expert", 1)
    schedule: str = _flag(SCHEDULES, "pipeline schedule")
    virtual_stages: int = _flag(None, "chunks on each stage of an interleaved one (default: 2)", 1)
    optimizer_instances: int = _flag(1, "copies of the sharded state: 1 is ZeRO, and dp is DDP", 1)
    shard_weights: bool = _flag(False, "ZeRO-3, or FSDP: shard the weights and gradients too")
    recompute: bool = _flag(False, "activation checkpointing: run each layer again in backward")

    device: str = _flag(("auto", "cpu", "cuda", "mps"), "auto is cuda if it works", group="system")
    dtype: str = _flag(("auto", "float32", "bfloat16", "float64"), "auto is bfloat16 if it is fast")
    compile: bool = _flag(False, "torch.compile the blocks, or their element-wise parts")
    bitwise: bool = _flag(False, "the same bits on any number of ranks, and through any resume")
    timeout: float = _flag(600.0, "seconds that a rank waits for the others", 1, 1e9)

    config: str | None = _flag(None, "a TOML file of flags, which others override", group="run")
    out_dir: str = _flag("out", "the run's folder; if it holds a run, that run is resumed")
    init_from: str | None = _flag(None, "fine-tune this checkpoint's model, with its tokenizer")
    branch_from: str | None = _flag(None, "continue this checkpoint's run in a new --out-dir")
    log_every: int = _flag(50, "steps between console lines", 1)
    eval_every: int = _flag(200, "steps between evaluations; 0 is only at the end")
    eval_tokens: int = _flag(32768, "validation tokens in an evaluation; 0 is the whole split")

    save_every: int = _flag(0, "steps between checkpoints; 0 is never", group="saving")
    save_minutes: float = _flag(5.0, "minutes between checkpoints; 0 is never")
    keep_last: int = _flag(3, "how many of the newest checkpoints to keep; 0 keeps all")
    keep_every: int = _flag(0, "steps between milestones: checkpoints that are never deleted")
    stop_after: int | None = _flag(None, "save and stop at this step")
    time_limit: float | None = _flag(None, "save and stop after this many seconds")

    threads = derived = cast(Any, None)  # no flags: `run_record.resolve` notes these

    def dp(self, world: int) -> int:
        return world // (self.tp * self.cp * self.pp)

    def micro_batches(self, world: int) -> int:
        """That each rank runs in a step. Under an uneven split, some ranks' last one is spare."""
        return math.ceil(self.global_batch_size // self.micro_batch_size / self.dp(world))

    @property
    def stage_of(self) -> tuple[int, ...]:
        """The pipeline stage of each chunk of layers."""
        return placement(make_schedule(self.schedule, self.pp, 1, self.virtual_stages))

    def has_weight_passes(self) -> bool:
        return any(action.kind == "W" for action in make_schedule(self.schedule, self.pp, 1)[0])


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
SHAPE = [*(f.name for f in dataclasses.fields(ModelConfig) if f.name in FIELDS), "head_dim"]
PATHS = "data", "val_data", "mix", "init_from", "branch_from", "config", "out_dir"
LAYOUT = "tp", "cp", "pp", "ep", "etp", "optimizer_instances", "shard_weights"
EXECUTION = "schedule", "virtual_stages", "micro_batch_size", "recompute", "compile"
# Each launch chooses these for itself, and keeps all others from the run's last launch.
OF_A_LAUNCH = *LAYOUT, *EXECUTION, *PATHS[3:], "device", "timeout", "stop_after", "time_limit"
# The first of a pair ousts the second from older settings, and is refused beside it in the same.
_RIVALS = [("steps", "epochs"), ("epochs", "steps"), ("data", "mix")]
_RIVALS += [("mix", "data"), ("mix", "val_data"), ("mix", "epochs")]


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags are never abbreviated, and may have underscores for dashes."""
        self.allow_abbrev = False
        words = args and [re.sub(r"^--([\w-]+)(?==|$)", lambda m: dashed(m[1]), w) for w in args]
        for flag in "--data", "--val-data", "--mix":
            if [word.split("=")[0] for word in words or []].count(flag) > 1:
                self.error(f"only the last {flag} would be read: give it once, with all the data")
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:  # argparse's own exit would skip the error file
        raise UsageError(f"{message}; see --help")


def _parse(words: Sequence[str]) -> dict[str, Any]:
    about = "Train a GPT, in one process or on many. The data-parallel degree is what is left over."
    parser = Parser(description=about, usage="%(prog)s [flags]", argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"nanoshard {VERSION}")
    for name, field in FIELDS.items():
        if field.metadata["group"]:
            group = parser.add_argument_group(field.metadata["group"])
        kind, some = (get_args(field.type) or [field.type])[0], field.metadata["default"]
        how: Any = {"choices": [*filter(None, some)]} if type(some) is tuple else {"metavar": "X"}
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else how | {"type": kind}
        text = field.metadata["text"] + f" (default: {field.default})" * (field.default is not None)
        group.add_argument(dashed(name), help=text.replace("%", "%%"), **how)
    given, unknown = parser.parse_known_args(words)
    for word in (word.split("=")[0] for word in unknown):
        close = difflib.get_close_matches(word, map(dashed, FIELDS), n=1, cutoff=0.75)
        hint = "torchrun's go before the script, and docs/flags.md has other trainers'"
        hint = f"did you mean {close[0]}?" if close else "use --config" if ".toml" in word else hint
        raise UsageError(f"unknown flag {word}: {hint}")
    return vars(given)


def _read_toml(path: Path) -> dict[str, Any]:
    """Its keys and values are more words for the same parser."""
    words = []
    try:
        with open(path, "rb") as file:
            table = tomllib.loads("".join(decode(path, file)))
        for key, value in table.items():
            if isinstance(value, dict | list) or key == "config":
                raise UsageError(f'write {key} as a top-level line, such as mix = "a=70,b=30"')
            switch = dashed(key if value else f"no_{key}")
            words.append(switch if isinstance(value, bool) else f"{dashed(key)}={value}")
        return _parse(words)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {str(error).removeprefix(f'{path}, ')}") from None


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that the user gave, on the command line or in --config."""
    given = _parse(argv)
    if given.get("config"):
        given = override(_read_toml(Path(given["config"]).expanduser()), given)
    for pair in filter({*given}.issuperset, _RIVALS):
        raise UsageError(f"{' and '.join(map(dashed, pair))} exclude each other: give one")
    for name, value in given.items():
        least, most = FIELDS[name].metadata["least"], FIELDS[name].metadata["most"]
        if value == "":
            raise UsageError(f"{dashed(name)} is empty: give a path, or leave the flag out")
        if not isinstance(value, str) and not least <= value <= most:
            raise UsageError(f"{dashed(name)} is {value}, but must be from {least} to {most:,}")
        if name in PATHS:  # whole, since the next launch may start in another folder
            paths = mix_entries(value) if name == "mix" else [value]
            given[name] = ",".join(os.path.abspath(os.path.expanduser(path)) for path in paths)
    return given


def mix_entries(text: str) -> list[str]:
    return re.findall(r"[\s,]*(.*?=[^,=/]*|[^,]+)(?:,|$)", text)


def override(older: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    """The newer settings, and those of the older ones that still make sense beside them."""
    gone = [name for flag, name in _RIVALS if flag in newer]
    gone += ["decay_steps"] * (newer.get("lr_schedule", "wsd") != "wsd")
    if size := older.get("micro_batch_size"):  # it has to go on dividing the batch
        older = older | {"micro_batch_size": math.gcd(size, newer.get("global_batch_size", 0))}
    return {name: value for name, value in older.items() if name not in gone} | newer


def fill_in(cfg: Config) -> Config:
    """The defaults that follow from other flags."""
    lr = (1e-4 if cfg.init_from else 3e-3) if cfg.lr is None else cfg.lr
    derived: Any = dict(n_kv_head=cfg.n_head, ffn_hidden=32 * math.ceil(cfg.n_embd / 12))
    derived |= dict(lr=lr, min_lr=lr / 10, warmup_steps=min(50, cfg.steps // 10))
    # A single gate that is scaled to 1 would give the router no gradient.
    derived |= dict(moe_norm_gates=cfg.moe_top_k > 1, init_std=(3 * cfg.n_embd) ** -0.5)
    derived |= dict(virtual_stages=2 if cfg.schedule == "interleaved" else 1)
    return dataclasses.replace(cfg, **{k: v for k, v in derived.items() if vars(cfg)[k] is None})


def default_micro_batch(cfg: Config, world: int) -> int:
    """The largest that sits well in a CPU's cache or on a GPU, leaves enough micro-batches to fill
    a pipeline, and wastes little when the batch is dealt out."""
    batch, dp = cfg.global_batch_size, 1 if cfg.bitwise else cfg.dp(world)
    mine = math.ceil(batch / dp)
    # Under --bitwise it is the same on any number of ranks, and leaves something to deal out.
    most = batch // 8 if cfg.bitwise else mine if cfg.pp == 1 else mine // (2 * cfg.pp)
    for size in range(min(most, (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len), 0, -1):
        run = math.ceil(batch / size / dp) * size  # sequences, with the spare ones
        if batch % size == 0 and run <= mine * (1.05 if batch % dp else 1):
            return size
    return 1


def problems(cfg: Config, world: int) -> Iterator[str]:
    """Why filled-in settings cannot be built. Take only the first: later rules rely on it."""
    size, name = vars(cfg) | {"ranks": world}, cfg.schedule
    if cfg.n_layer // cfg.moe_every * cfg.n_expert > 2**17:  # start-up builds every one
        yield f"all layers' experts are past the limit of {2**17:,}: lower --n-expert"
    if cfg.ep * cfg.etp > 1 and not cfg.n_expert:
        yield "--ep and --etp split experts, and the model has none: give --n-expert"

    # In each rule, the product of the other flags has to divide the last one.
    rules = ["n_head n_embd"] * (not cfg.head_dim) + ["n_kv_head n_head", "tp cp pp ranks"]
    rules += ["tp n_head", "tp n_kv_head", "tp cp seq_len", "ep n_expert", "etp ffn_hidden"]
    rules += ["tp ffn_hidden"] * (not cfg.n_expert or cfg.moe_every > 1)
    rules += ["ep etp pp ranks", "optimizer_instances tp pp ranks"]
    rules += ["micro_batch_size global_batch_size"] * bool(cfg.micro_batch_size)
    for *parts, whole in map(str.split, rules):
        if size[whole] % (product := math.prod(size[name] for name in parts)):
            factors = " x ".join(f"{dashed(name)} {size[name]}" for name in parts if size[name] > 1)
            what = "the number of ranks that torchrun starts" if whole == "ranks" else dashed(whole)
            remedy = f"choose a divisor of that, or make it a multiple of {product}"
            yield f"{factors} does not divide {what} ({size[whole]}): {remedy}"

    if (cfg.head_dim or cfg.n_embd // cfg.n_head) % 2:
        yield "rotary positions need an even head width: give an even --head-dim"
    if cfg.cp > 1 and cfg.seq_len % (2 * cfg.cp):
        yield f"--cp cuts a sequence into {2 * cfg.cp} pieces: make --seq-len a multiple of that"
    if cfg.tp > (cfg.vocab_size or cfg.tp):
        yield f"--tp {cfg.tp} exceeds the vocabulary: use --vocab-size {cfg.tp}"
    for part, whole in ("moe_top_k", "n_expert"), ("moe_every", "n_layer"):
        if cfg.n_expert and size[part] > size[whole]:
            yield f"{dashed(part)} exceeds {dashed(whole)}: use {dashed(part)} {size[whole]}"
    if cfg.virtual_stages > 1 and make_schedule(name, 1, 1, 2) == make_schedule(name, 1, 1):
        yield f"--virtual-stages is not for --schedule {cfg.schedule}: use --schedule interleaved"
    if (n := cfg.pp * cfg.virtual_stages) > cfg.n_layer or (n := len(cfg.stage_of)) > cfg.n_layer:
        yield f"the pipeline has {n} chunks, and each needs a layer: lower --pp, or raise --n-layer"
    if cfg.decay_steps and cfg.lr_schedule != "wsd":
        yield f"--decay-steps is not for --lr-schedule {cfg.lr_schedule}: use --lr-schedule wsd"
    if cfg.decay_steps and 0 < cfg.steps < (needed := cfg.warmup_steps + cfg.decay_steps):
        yield f"--decay-steps and the warm-up take {needed} steps: lower them, or raise --steps"
    if cfg.lr < cfg.min_lr and cfg.lr_schedule != "constant":
        yield f"--min-lr {cfg.min_lr:g} is above --lr: use --min-lr {cfg.lr / 10:g}"
