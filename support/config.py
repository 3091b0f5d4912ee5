"""The flags: what can be asked for, what cannot be built, and what is probably a mistake."""

import argparse
import dataclasses
import difflib
import functools
import math
import re
import tomllib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import parallel
from model import ModelConfig
from support import VERSION, UsageError
from support.token_files import decode


def _flag(default: Any, text: str, least: float = 0, below: float = 2**63, group: str = "") -> Any:
    about = {"help": text, "least": least, "below": below, "group": group}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(kw_only=True)
class Config:
    """One field for each flag and TOML key. Where the default is None and the type is not optional,
    `run_record.resolve` fills the value in."""

    data: str | None = _flag(None, "text or tokens (default: Python's source code)", group="data")
    mix: str | None = _flag(None, "in place of --data: several sources, as prose=70,code=30")
    val_data: str | None = _flag(None, "default: the validation files in --data, or its last 10%")
    vocab_size: int = _flag(None, "rows of the embedding table (default: the tokenizer's)", 1)
    token_dtype: str | None = _flag(None, "the dtype of token files that have no header")
    mask_documents: bool = _flag(False, "attention does not cross the data's end-of-text token")

    n_layer: int = _flag(4, "transformer blocks", 1, group="model")
    n_head: int = _flag(4, "query heads", 1)
    n_kv_head: int = _flag(None, "key and value heads, for GQA (default: --n-head)", 1)
    n_embd: int = _flag(128, "model width", 1)
    ffn_hidden: int = _flag(None, "feed-forward width (default: 8/3 x --n-embd)", 1)
    seq_len: int = _flag(64, "context length, in tokens", 1)
    tie_embeddings: bool = _flag(False, "share the weights of the embedding and the output head")
    dropout: float = _flag(0.0, "dropout rate on the residual branches", below=1)
    init_std: float = _flag(None, "standard deviation of new weights (default: 1/sqrt(3 x width))")
    head_dim: int | None = _flag(None, "a head's width (default: --n-embd / --n-head)", 1)
    qk_norm: bool = _flag(False, "apply RMSNorm to each head's queries and keys")
    qkv_bias: bool = _flag(False, "biases on queries, keys and values")
    rope_theta: float = _flag(10000.0, "base of the rotary positions (RoPE)", 1)

    n_expert: int = _flag(0, "experts in a layer; 0 is a dense model", group="mixture of experts")
    moe_top_k: int = _flag(2, "experts that each token is routed to", 1)
    moe_every: int = _flag(1, "only every Nth block has experts", 1)
    moe_aux_coef: float = _flag(0.01, "weight of the load-balancing loss")
    moe_norm_gates: bool = _flag(True, "scale each token's gates to sum to 1")

    steps: int = _flag(600, "optimizer steps in the whole run", group="batch")
    epochs: float | None = _flag(None, "in place of --steps: passes over the data", below=1e9)
    global_batch_size: int = _flag(16, "sequences in a step, over all ranks", 1)
    micro_batch_size: int = _flag(None, "sequences in one forward pass; gradients accumulate", 1)
    seed: int = _flag(0, "seed of the weights, the data order and dropout")

    optimizer: str = _flag("adamw", "muon is for the blocks' matrices only", group="update")
    lr: float = _flag(3e-3, "peak learning rate")
    min_lr: float = _flag(None, "learning rate at the last step (default: --lr / 10)")
    warmup_steps: int = _flag(50, "steps of linear warm-up")
    lr_schedule: str = _flag("cosine", "wsd is warm-up, stable, linear decay")
    decay_steps: int | None = _flag(None, "of wsd (default: 40% of the steps after the warm-up)", 1)
    beta1: float = _flag(0.9, "AdamW's first moment, and Muon's momentum", below=1)
    beta2: float = _flag(0.95, "AdamW's second moment", below=1)
    weight_decay: float = _flag(0.1, "weight decay, on matrices only")
    grad_clip: float = _flag(1.0, "largest global gradient norm; 0 is no clipping")

    tp: int = _flag(1, "tensor parallelism: ranks that split each matrix", 1, group="layout")
    cp: int = _flag(1, "context parallelism: ranks that split each sequence", 1)
    pp: int = _flag(1, "pipeline parallelism: stages that split the layers", 1)
    ep: int = _flag(1, "expert parallelism: ranks that split the experts", 1)
    etp: int = _flag(1, "expert tensor parallelism: ranks that split each expert", 1)
    schedule: str = _flag("1f1b", "pipeline schedule")
    virtual_stages: int = _flag(None, "chunks on each stage of an interleaved one (default: 2)", 1)
    optimizer_instances: int = _flag(1, "copies of the sharded state: 1 is ZeRO, and dp is DDP", 1)
    shard_weights: bool = _flag(False, "ZeRO-3, or FSDP: shard the weights and gradients too")
    recompute: bool = _flag(False, "activation checkpointing: run each layer again in backward")

    device: str = _flag("auto", "auto is cuda if each rank has a GPU that works", group="system")
    dtype: str = _flag("auto", "bfloat16 is mixed precision, which auto takes where it is fast")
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

    threads = None  # not a flag: what a --bitwise run has used so far

    def dp(self, world: int) -> int:
        return world // (self.tp * self.cp * self.pp)

    def micro_batches(self, world: int) -> int:
        """That each rank runs in a step. Under an uneven split, some ranks' last one is spare."""
        return math.ceil(self.global_batch_size // self.micro_batch_size / self.dp(world))

    @property
    def stage_of(self) -> tuple[int, ...]:
        """The pipeline stage of each chunk of layers."""
        return parallel.placement(_schedule(self.schedule, self.pp, 1, self.virtual_stages))

    @property
    def has_weight_passes(self) -> bool:
        schedule = _schedule(self.schedule, self.pp, 1, self.virtual_stages)
        return any(action.kind == "W" for actions in schedule for action in actions)


_schedule = functools.cache(parallel.make_schedule)  # one micro-batch shows its chunks and passes
FIELDS = {field.name: field for field in dataclasses.fields(Config)}
SHAPE = [*(f.name for f in dataclasses.fields(ModelConfig) if f.name in FIELDS), "head_dim"]
CHOICES = dict(token_dtype="uint16 uint32", optimizer="adamw muon", device="auto cpu cuda mps")
CHOICES |= dict(lr_schedule="cosine wsd constant", dtype="auto float32 bfloat16 float64")
CHOICES |= dict(schedule=" ".join(parallel.SCHEDULES))
# Past these, start-up itself would take long. It builds every expert of every layer.
LIMITS = dict(n_layer=2**11, n_embd=2**20, n_head=2**14, n_kv_head=2**14, head_dim=2**14)
LIMITS |= dict(ffn_hidden=2**24, vocab_size=2**26, n_expert=2**13, seq_len=2**24)
LIMITS |= dict(global_batch_size=2**32)
MOST_EXPERTS = 2**17


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Flags are never abbreviated, and may have underscores for dashes."""
        self.allow_abbrev = False
        words = args and [re.sub(r"^--([\w-]+)(?==|$)", lambda m: dashed(m[1]), w) for w in args]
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
        kind = (typing.get_args(field.type) or [field.type])[0]
        how: Any = {"choices": CHOICES[name].split()} if name in CHOICES else {"metavar": "X"}
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else how | {"type": kind}
        text = field.metadata["help"] + f" (default: {field.default})" * (field.default is not None)
        group.add_argument(dashed(name), help=text.replace("%", "%%"), **how)
    given, unknown = parser.parse_known_args(words)
    for word in (word.split("=")[0] for word in unknown):
        close = difflib.get_close_matches(word, map(dashed, FIELDS), n=1, cutoff=0.75)
        hint = "see --help, and docs/flags.md for other trainers' flags"
        hint = f"did you mean {close[0]}?" if close else hint
        if re.match("--(nproc|nnodes|node-rank|rdzv|standalone|max-restarts|master)", word):
            hint = "it is torchrun's, so put it before the script"
        raise UsageError(f"unknown flag {word}: {'use --config' if '.toml' in word else hint}")
    return vars(given)


def _read_toml(path: Path) -> dict[str, Any]:
    """Its keys and values are more words for the same parser."""
    words = []
    try:
        with open(path, "rb") as file:
            table = tomllib.loads("".join(decode(path, file)))
        for key, value in table.items():
            if isinstance(value, dict | list) or key == "config":
                raise UsageError(f"{key} cannot be here: write top-level lines like n_layer = 4")
            switch = dashed(key if value else f"no_{key}")
            words.append(switch if isinstance(value, bool) else f"{dashed(key)}={value}")
        return _parse(words)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {str(error).removeprefix(f'{path}, ')}") from None


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that the user gave, on the command line or in --config."""
    given = _parse(argv)
    in_file = _read_toml(Path(given["config"])) if given.get("config") else {}
    for pair in ("steps", "epochs"), ("data", "mix"):  # a flag overrides its counterpart too
        in_file = {k: v for k, v in in_file.items() if not (k in pair and given.keys() & pair)}
    if "micro_batch_size" in in_file:  # it has to go on dividing the batch
        batch = given.get("global_batch_size", 0)
        in_file["micro_batch_size"] = math.gcd(in_file["micro_batch_size"], batch)
    given = in_file | given
    for pair in ("epochs", "steps"), ("epochs", "mix"), ("data", "mix"), ("val_data", "mix"):
        if given.keys() >= set(pair):
            raise UsageError(f"{' and '.join(map(dashed, pair))} exclude each other: give one")
    for name, value in given.items():
        least, below = FIELDS[name].metadata["least"], FIELDS[name].metadata["below"]
        if value == "":
            raise UsageError(f"{dashed(name)} is empty: give a path, or leave the flag out")
        if not isinstance(value, str) and not least <= value < below:
            limit = f"below {below}" if value >= below else f"at least {least}"
            raise UsageError(f"{dashed(name)} is {value}, but must be {limit}")
    return given


def fill_in(cfg: Config) -> Config:
    """The defaults that follow from other flags."""
    derived: Any = dict(n_kv_head=cfg.n_head, ffn_hidden=32 * math.ceil(cfg.n_embd / 12))
    derived |= dict(min_lr=cfg.lr / 10, init_std=(3 * cfg.n_embd) ** -0.5)
    derived |= dict(virtual_stages=2 if cfg.schedule == "interleaved" else 1)
    return dataclasses.replace(cfg, **{k: v for k, v in derived.items() if vars(cfg)[k] is None})


def default_micro_batch(cfg: Config, world: int) -> int:
    """The largest that sits well in a CPU's cache or on a GPU, leaves enough micro-batches to fill
    a pipeline, and wastes little when the batch is dealt out."""
    batch, dp = cfg.global_batch_size, 1 if cfg.bitwise else cfg.dp(world)
    mine = math.ceil(batch / dp)
    most = mine if cfg.pp == 1 else mine // (2 * cfg.pp)
    if cfg.bitwise:  # the same on any number of ranks, and with something to deal out
        most = batch // 8
    for size in range(min(most, (16384 if cfg.device == "cuda" else 2048) // cfg.seq_len), 0, -1):
        run = math.ceil(batch / size / dp) * size  # sequences, with the spare ones
        if batch % size == 0 and run <= mine * (1.05 if batch % dp else 1):
            return size
    return 1


def problems(cfg: Config, world: int) -> Iterator[str]:
    """Why filled-in settings cannot be built. Take only the first: later rules rely on it."""
    size = vars(cfg) | {"ranks": world}
    for name, limit in LIMITS.items():
        if (size[name] or 0) > limit:
            yield f"{dashed(name)} {size[name]} is past the limit of {limit:,}: lower it"
    if cfg.n_layer // cfg.moe_every * cfg.n_expert > MOST_EXPERTS:
        yield f"all layers' experts are past the limit of {MOST_EXPERTS:,}: lower --n-expert"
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
    for name, whole in ("moe_top_k", "n_expert"), ("moe_every", "n_layer"):
        if cfg.n_expert and size[name] > size[whole]:
            yield f"{dashed(name)} exceeds {dashed(whole)}: use {dashed(name)} {size[whole]}"
    if cfg.virtual_stages > 1 and _schedule(cfg.schedule, 1, 1, 2) == _schedule(cfg.schedule, 1, 1):
        yield f"--virtual-stages is not for --schedule {cfg.schedule}: use --schedule interleaved"
    if (n := cfg.pp * cfg.virtual_stages) > cfg.n_layer or (n := len(cfg.stage_of)) > cfg.n_layer:
        yield f"the pipeline has {n} chunks, and each needs a layer: lower --pp, or raise --n-layer"
    if cfg.decay_steps and cfg.lr_schedule != "wsd":
        yield f"--decay-steps is not for --lr-schedule {cfg.lr_schedule}: use --lr-schedule wsd"
    if cfg.decay_steps and 0 < cfg.steps < (needed := cfg.warmup_steps + cfg.decay_steps):
        yield f"--decay-steps and the warm-up take {needed} steps: lower them, or raise --steps"


def doubts(cfg: Config, argv: Sequence[str]) -> Iterator[str]:
    """Settings that can run, but are probably not what the user means."""
    for flag in "--data", "--val-data", "--mix":
        if sum(dashed(word[2:]).split("=")[0] == flag for word in argv) > 1:
            yield f"only the last {flag} is read: for all, use one folder or one --mix"
    if cfg.warmup_steps > cfg.steps > 0:
        yield f"the run ends during its warm-up: use --warmup-steps {cfg.steps // 10}"
    if cfg.lr < cfg.min_lr and cfg.lr_schedule != "constant":
        yield f"the rate rises where it should decay: use --min-lr {cfg.lr / 10:g}"
    if cfg.init_from and not cfg.branch_from and cfg.lr >= Config.lr and cfg.steps:
        yield f"--lr {cfg.lr:g} can undo what the model of --init-from has learnt: try --lr 1e-4"
    if cfg.n_expert > 1 and cfg.moe_top_k == 1 and cfg.moe_norm_gates:
        yield "with --moe-top-k 1 the router gets no gradient: start with --no-moe-norm-gates"
