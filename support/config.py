"""The settings of a run: a field of `Config` for each flag."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

from checkpoint import Json
from model import ModelConfig
from parallel import SCHEDULES, make_schedule, placement


class Flag(NamedTuple):
    """What the parser needs to know besides a field's type and default."""

    text: str
    choices: list[str]
    least: float
    most: float  # past the model's limits, start-up itself would take long
    group: str  # a heading of --help, which begins at this flag


def _flag(default: Any, text: str, least: float = 0, most: float = 2**62, group: str = "") -> Any:
    """In place of the default, a tuple has the choices, with the default first."""
    choices = []
    if isinstance(default, tuple):
        choices = [choice for choice in default if choice]
        default = default[0]
    flag = Flag(text, choices, least, most, group)
    return dataclasses.field(default=default, metadata={"flag": flag})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One field for each flag and TOML key. Where the default is None and the type is not optional,
    settings.py fills the value in."""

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

    steps: int = _flag(
        600, "of the whole run; a fine-tune's default ends by epoch 3", group="batch"
    )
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
    compile: bool = _flag(False, "torch.compile the blocks")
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

    threads: int = 1  # under --bitwise. It has no flag, as OMP_NUM_THREADS sets it

    def flags(self) -> Json:
        return {name: getattr(self, name) for name in FIELDS}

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


FIELDS = {field.name: field for field in dataclasses.fields(Config) if field.metadata}
SHAPE = [*(f.name for f in dataclasses.fields(ModelConfig) if f.name in FIELDS), "head_dim"]
PARENTS = "init_from", "branch_from"
PATHS = "data", "val_data", "mix", *PARENTS, "config", "out_dir"
LAYOUT = "tp", "cp", "pp", "ep", "etp", "optimizer_instances", "shard_weights"
EXECUTION = "schedule", "virtual_stages", "micro_batch_size", "recompute", "compile"
# Each launch chooses these for itself, and keeps all others from the run's last launch.
OF_A_LAUNCH = {*LAYOUT, *EXECUTION, "config", "out_dir", "device"}
OF_A_LAUNCH |= {"timeout", "stop_after", "time_limit"}
# Unless they were ever given, these follow a new --lr and --steps.
FOLLOWERS = "min_lr", "warmup_steps"
# A flag is refused beside one of its rivals, and takes their place in older settings.
RIVALS = {
    "steps": ["epochs"],
    "epochs": ["steps"],
    "data": ["mix"],
    "mix": ["data", "val_data", "epochs"],
}


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def mix_entries(text: str) -> list[str]:
    """The PATH=WEIGHT entries of --mix. A path may have commas and equals signs of its own."""
    return re.findall(r"[\s,]*(.*?=[^,=/]*|[^,]+)(?:,|$)", text)


def override(older: Json, newer: Json) -> Json:
    """The newer settings, and those of the older ones that still make sense beside them."""
    kept = dict(older)
    for name in newer:
        for rival in RIVALS.get(name, []):
            kept.pop(rival, None)
    if newer.get("lr_schedule", "wsd") != "wsd":
        kept.pop("decay_steps", None)
    if "micro_batch_size" in kept and "global_batch_size" in newer:  # it has to go on dividing that
        kept["micro_batch_size"] = math.gcd(kept["micro_batch_size"], newer["global_batch_size"])
    return kept | newer
