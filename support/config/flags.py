"""What can be asked for: the flags, on the command line or in a TOML file."""

import argparse
import dataclasses
import difflib
import functools
import math
import os
import re
import sys
import tomllib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NoReturn

import parallel
from model import ModelConfig
from support.config.foreign_flags import our_flag_for
from support.data.text import read_text
from support.errors import UsageError


def _flag(
    default: Any,
    text: str,
    least: float = 0,
    below: float = 2**63,
    group: str = "",
    choices: tuple[str, ...] | None = None,
) -> Any:
    about = {"help": text, "least": least, "below": below, "group": group, "choices": choices}
    return dataclasses.field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Config:
    """One field for each flag and TOML key. Where the default is None and the type is not optional,
    `resolve` fills the value in."""

    data: str | None = _flag(
        None, "a file or folder of text or tokens (default: Python's own source code)", group="data"
    )
    mix: str | None = _flag(None, "in place of --data: sources, with their shares of the sequences")
    val_data: str | None = _flag(
        None, "validation data (default: the validation files in --data, or else its last 10%)"
    )
    vocab_size: int = _flag(
        None, "rows of the embedding table (default: the size of the data's tokenizer)", 1
    )
    token_dtype: Literal["uint16", "uint32"] | None = _flag(
        None, "the dtype of token files that have no header"
    )
    mask_documents: bool = _flag(False, "attention does not cross the data's end-of-text token")

    n_layer: int = _flag(4, "transformer blocks", 1, group="model")
    n_head: int = _flag(4, "query heads", 1)
    n_kv_head: int | None = _flag(None, "key and value heads, for GQA (default: --n-head)", 1)
    n_embd: int = _flag(128, "model width", 1)
    ffn_hidden: int | None = _flag(None, "feed-forward width (default: 8/3 x --n-embd)", 1)
    seq_len: int = _flag(64, "context length, in tokens", 1)
    tie_embeddings: bool = _flag(False, "share the weights of the embedding and the output head")
    dropout: float = _flag(0.0, "dropout rate on the residual branches", below=1)
    init_std: float = _flag(
        None, "standard deviation of new weights (default: 1/sqrt(3 x --n-embd))"
    )
    head_dim: int | None = _flag(None, "a head's width (default: --n-embd / --n-head)", 1)
    qk_norm: bool = _flag(False, "apply RMSNorm to each head's queries and keys")
    qkv_bias: bool = _flag(False, "biases on queries, keys and values")
    rope_theta: float = _flag(10000.0, "base of the rotary positions (RoPE)", 1)

    n_expert: int = _flag(
        0, "experts in a mixture-of-experts (MoE) layer; 0 is dense", group="experts"
    )
    moe_top_k: int = _flag(2, "experts that each token is routed to", 1)
    moe_every: int = _flag(1, "only every Nth block has experts", 1)
    moe_aux_coef: float = _flag(0.01, "weight of the load-balancing loss")
    moe_norm_gates: bool = _flag(True, "scale each token's gates to sum to 1")

    steps: int = _flag(600, "optimizer steps in the whole run", group="batch")
    epochs: float | None = _flag(
        None, "in place of --steps: passes over the training data", below=1e9
    )
    global_batch_size: int = _flag(16, "sequences in a step, over all ranks", 1)
    micro_batch_size: int = _flag(
        None,
        "sequences in one forward pass; the rest is gradient accumulation (default: what fits)",
        1,
    )
    seed: int = _flag(0, "seed of the weights, the data order and dropout")

    optimizer: Literal["adamw", "muon"] = _flag(
        "adamw", "muon updates the blocks' matrices, and AdamW the rest", group="update"
    )
    lr: float = _flag(3e-3, "peak learning rate")
    min_lr: float = _flag(None, "learning rate at the last step (default: --lr / 10)")
    warmup_steps: int = _flag(50, "steps of linear warm-up")
    lr_schedule: Literal["cosine", "wsd", "constant"] = _flag(
        "cosine", "wsd is warm-up, stable, linear decay"
    )
    decay_steps: int | None = _flag(
        None, "length of wsd's decay (default: 40% of the steps after the warm-up)", 1
    )
    beta1: float = _flag(0.9, "AdamW's first moment, and Muon's momentum", below=1)
    beta2: float = _flag(0.95, "AdamW's second moment", below=1)
    weight_decay: float = _flag(0.1, "weight decay, on matrices only")
    grad_clip: float = _flag(1.0, "largest global gradient norm; 0 is no clipping")

    tp: int = _flag(
        1,
        "tensor and sequence parallelism: ranks that split each matrix",
        1,
        group="parallelism (dp = world size / tp / cp / pp)",
    )
    cp: int = _flag(1, "context parallelism: ranks that split each sequence", 1)
    pp: int = _flag(1, "pipeline parallelism: stages that split the layers", 1)
    ep: int = _flag(1, "expert parallelism: ranks that split the experts", 1)
    etp: int = _flag(1, "expert tensor parallelism: ranks that split each expert", 1)
    schedule: str = _flag("1f1b", "pipeline schedule", choices=parallel.SCHEDULES)
    virtual_stages: int = _flag(
        None, "chunks of layers on each stage under --schedule interleaved (default: 2)", 1
    )
    optimizer_instances: int = _flag(
        1,
        "copies of the sharded state: 1 is ZeRO-1, dp is plain DDP, and with --shard-weights "
        "more than 1 is HSDP",
        1,
    )
    shard_weights: bool = _flag(False, "ZeRO-3, or FSDP: shard the weights and gradients too")
    recompute: bool = _flag(
        False,
        "activation checkpointing: keep only each layer's input, and run it again in backward",
    )

    device: Literal["auto", "cpu", "cuda", "mps"] = _flag(
        "auto", "auto: cuda if each rank has a GPU that works", group="system"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float64"] = _flag(
        "auto", "bfloat16 is mixed precision, and auto takes it where the hardware has it"
    )
    compile: bool = _flag(False, "torch.compile the blocks, or their element-wise parts")
    bitwise: bool = _flag(False, "the same bits on any number of ranks, and through any resume")
    timeout: float = _flag(600.0, "seconds that a rank waits for the others", 1, 1e9)

    config: str | None = _flag(
        None, "a TOML file of flags; the command line overrides it", group="run"
    )
    out_dir: str = _flag("out", "the run's folder; if it holds a run, that run is resumed")
    init_from: str | None = _flag(
        None, "fine-tune: start from this checkpoint's shape, tokenizer and weights"
    )
    branch_from: str | None = _flag(
        None, "continue this checkpoint, with its optimizer state, in a new --out-dir"
    )
    log_every: int = _flag(50, "steps between console lines", 1)
    eval_every: int = _flag(200, "steps between evaluations; 0 is only at the end")
    eval_tokens: int = _flag(32768, "validation tokens in an evaluation; 0 is the whole split")

    save_every: int = _flag(0, "steps between checkpoints; 0 is never", group="saving")
    save_minutes: float = _flag(5.0, "minutes between checkpoints; 0 is never")
    keep_last: int = _flag(3, "how many of the newest checkpoints to keep; 0 keeps all")
    keep_every: int = _flag(
        0, "steps between milestones, which are checkpoints that are never deleted"
    )
    stop_after: int | None = _flag(None, "save and stop at this step")
    time_limit: float | None = _flag(None, "save and stop after this many seconds")

    def dp(self, world: int) -> int:
        return world // (self.tp * self.cp * self.pp)

    def micro_batches(self, world: int) -> int:
        """That each rank runs in a step. Under an uneven split, some ranks' last one is spare."""
        return math.ceil(self.global_batch_size // self.micro_batch_size / self.dp(world))

    @property
    def stage_of(self) -> tuple[int, ...]:
        """The pipeline stage of each chunk of layers."""
        return parallel.placement(one_micro_batch(self.schedule, self.pp, self.virtual_stages))

    @property
    def has_weight_passes(self) -> bool:
        schedule = one_micro_batch(self.schedule, self.pp, self.virtual_stages)
        return any(action.kind == "W" for actions in schedule for action in actions)


@functools.lru_cache(maxsize=256)
def one_micro_batch(name: str, pp: int, virtual: int) -> parallel.Schedule:
    """The shortest form of a schedule, which already shows its chunks and its kinds of passes."""
    return parallel.make_schedule(name, pp, 1, virtual)


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
SHAPE = [field.name for field in dataclasses.fields(ModelConfig) if field.name in FIELDS]
SHAPE.append("head_dim")  # ModelConfig's `head_width`
_ABOUT = "Train a GPT, in one process or in any layout of many."
_TORCHRUN = ("nproc", "nnodes", "node_rank", "rdzv", "standalone", "max_restarts", "master_")


_EXCLUSIVE = {
    ("epochs", "steps"): "give one of them",
    ("epochs", "mix"): "give --steps, and the opening lines say each source's epochs",
    ("mix", "data"): "put every source in --mix",
    ("mix", "val_data"): "give each source a file with val in its name, or let its end validate",
}


def parse_mix(text: str) -> dict[str, tuple[str | None, Fraction]]:
    """Each source's path and share, by name. The order in which they are given has no effect."""
    sources: dict[str, tuple[str | None, Fraction]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        path, _, weight = map(str.strip, entry.rpartition("="))
        if not path or not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", weight):
            raise UsageError(
                f"--mix has {entry}, with no weight of 0 or more: write it as prose=70,code=30"
            )
        name = os.path.basename(os.path.abspath(path))
        if name in sources:
            raise UsageError(f"--mix has two sources named {name}: rename one, or link to it")
        sources[name] = os.path.expanduser(path), Fraction(weight)
    if not (total := sum(weight for _, weight in sources.values())):
        raise UsageError("--mix has no weight above 0: write it as prose=70,code=30")
    return {name: (path, weight / total) for name, (path, weight) in sorted(sources.items())}


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def underscores_to_dashes(argv: Sequence[str]) -> list[str]:
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]


def _kind(name: str) -> tuple[Any, tuple[str, ...] | None]:
    """A flag's type, and its choices if it has any."""
    hint = FIELDS[name].type
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal:
        return str, typing.get_args(hint)
    return hint, FIELDS[name].metadata["choices"]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        if (script := Path(sys.argv[0])).name == "__main__.py":  # a tool that is a package
            options.setdefault("prog", f"python -m tools.{script.parent.name}")
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:  # argparse's own exit would skip the error file
        raise UsageError(f"{message}; see --help")


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The settings that the user gave, on the command line or in --config."""
    parser = Parser(description=_ABOUT, usage="%(prog)s [flags]")
    for name, field in FIELDS.items():
        if field.metadata["group"]:
            group = parser.add_argument_group(field.metadata["group"])
        kind, choices = _kind(name)
        how: dict[str, Any] = {"type": kind, "choices": choices}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif not choices:
            how["metavar"] = {int: "N", float: "X", str: "PATH"}[kind]
            how["metavar"] += "=WEIGHT,..." if name == "mix" else ""
        text = field.metadata["help"].replace("%", "%%")
        text += "" if field.default is None else f" (default: {field.default})"
        group.add_argument(dashed(name), help=text, default=argparse.SUPPRESS, **how)

    namespace, unknown = parser.parse_known_args(underscores_to_dashes(argv))
    if unknown:
        raise UsageError(_explain_unknown(unknown[0].split("=")[0]))
    given = vars(namespace)
    if "config" in given:
        in_file = _read_toml(Path(given["config"]))
        for pair in ("steps", "epochs"), ("data", "mix"):  # a flag overrides its counterpart too
            if given.keys() & pair:
                in_file = {name: value for name, value in in_file.items() if name not in pair}
        given = in_file | given
    for (name, other), remedy in _EXCLUSIVE.items():
        if name in given and other in given:
            raise UsageError(f"{dashed(name)} cannot be used with {dashed(other)}: {remedy}")
    for name, value in given.items():
        least, below = FIELDS[name].metadata["least"], FIELDS[name].metadata["below"]
        if not isinstance(value, str) and not least <= value < below:
            limit = f"below {below}" if value >= below else f"at least {least}"
            raise UsageError(f"{dashed(name)} is {value}, but must be {limit}")
        if value == "":
            raise UsageError(f"{dashed(name)} is empty: give a path, or leave the flag out")
    return given


def _explain_unknown(word: str) -> str:
    name = word.lstrip("-").replace("-", "_")
    if name.startswith(_TORCHRUN):
        return f"{word} is torchrun's flag: put it before the script (torchrun {word} ... train.py)"
    if word.endswith(".toml"):
        return f"unexpected argument {word}: use --config {word}"
    if ours := our_flag_for(name):
        return f"unknown flag {word}: use {ours}"
    close = difflib.get_close_matches(name.split(".")[-1], FIELDS, n=1)
    hint = f"did you mean {dashed(close[0])}?" if close else "see --help"
    return f"unknown flag {word}: {hint}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}; write lines like n_layer = 4") from None
    given = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"{path}: move the keys of [{key}] to the top level")
        if name not in FIELDS or name == "config":
            raise UsageError(f"{path}: {_explain_unknown(key)}")
        kind, choices = _kind(name)
        given[name] = value = float(value) if (kind, type(value)) == (float, int) else value
        if type(value) is not kind or (choices and value not in choices):
            wanted = f"one of {', '.join(choices)}" if choices else f"of type {kind.__name__}"
            raise UsageError(f"{path}: {key} is {value!r}, but must be {wanted}")
    return given
