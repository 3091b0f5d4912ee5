"""The transformers architectures that model.py can match, and the config.json of each."""

import copy
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from checkpoint import Json
from model import ModelConfig
from support.errors import UsageError
from tools._common import cli

if TYPE_CHECKING:
    import transformers

# For each field of ModelConfig, its key in config.json.
_DENSE = dict(
    vocab_size="vocab_size",
    n_layer="num_hidden_layers",
    n_embd="hidden_size",
    n_head="num_attention_heads",
    n_kv_head="num_key_value_heads",
    head_width="head_dim",
    ffn_hidden="intermediate_size",
    tie_embeddings="tie_word_embeddings",
    norm_eps="rms_norm_eps",
)
_MIXTRAL = _DENSE | dict(n_expert="num_local_experts", moe_top_k="num_experts_per_tok")
_QWEN_MOE = _MIXTRAL | dict(
    n_expert="num_experts",
    ffn_hidden="moe_intermediate_size",
    moe_every="decoder_sparse_step",
    moe_norm_gates="norm_topk_prob",
)
_LLAMA_3_ROPE = dict(  # these keys are in `rope_parameters`
    rope_factor="factor",
    rope_context="original_max_position_embeddings",
    rope_low_turns="low_freq_factor",
    rope_high_turns="high_freq_factor",
)


class _Family(NamedTuple):
    architecture: str
    keys: dict[str, str]
    always_on: list[str] = []  # the fields of ModelConfig that are true in all of its models


# By model_type. A model exports as the first family that can describe all of it.
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", _DENSE),
    "mistral": _Family("MistralForCausalLM", _DENSE),
    "qwen2": _Family("Qwen2ForCausalLM", _DENSE, ["qkv_bias"]),
    "qwen3": _Family("Qwen3ForCausalLM", _DENSE, ["qk_norm"]),
    "mixtral": _Family("MixtralForCausalLM", _MIXTRAL),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", _QWEN_MOE, ["qk_norm"]),
}
# model.py implements these settings only where they are off, or only at these values.
_ONLY_OFF = (
    "attention_bias",
    "mlp_bias",
    "sliding_window",
    "use_sliding_window",
    "mlp_only_layers",
    "rope_interleaved",
    "quantization_config",
)
_ONLY_AT = dict(hidden_act="silu", is_causal=True, partial_rotary_factor=1.0)
IGNORED = {  # these change training, and not the model
    "attention_dropout": "--dropout is on the residual branches",
    "router_jitter_noise": "the router has no noise",
}


# --- Reading a config.json -----------------------------------------------------------------------


def complete(config: Json) -> "transformers.PreTrainedConfig":
    """transformers' own reading of a config.json, with its defaults and its present names."""
    model_type = config.get("model_type")
    if model_type not in _FAMILIES:
        known = ", ".join(_FAMILIES)
        raise UsageError(f"model_type {model_type!r} is not implemented: choose {known}")
    # A null stands for the default, except that it turns Mistral's default window off.
    given = {key: x for key, x in config.items() if x is not None or key == "sliding_window"}
    auto_config = cli.need("transformers").AutoConfig
    try:
        return auto_config.for_model(**copy.deepcopy(given))
    except Exception as error:  # its checks raise many kinds
        raise UsageError(f"config.json is broken ({cli.first_words(error)}): fix it") from None


def _not_implemented(theirs: "transformers.PreTrainedConfig") -> list[str]:
    """The settings under which transformers computes what model.py cannot."""
    rope = theirs.rope_parameters
    settings = theirs.to_dict() | rope
    if theirs.model_type == "qwen2":  # it has its three biases whatever this says
        settings["attention_bias"] = False
    names = [name for name in _ONLY_OFF if settings.get(name)]
    names += [name for name, value in _ONLY_AT.items() if settings.get(name) not in (None, value)]
    has_dense_layers = settings.get("decoder_sparse_step", 1) > 1
    if has_dense_layers and theirs.intermediate_size != theirs.moe_intermediate_size:
        names += ["decoder_sparse_step", "moe_intermediate_size"]  # ours are as wide as an expert

    found = [f"{name} = {settings[name]}" for name in names]
    found += sorted(set(settings.get("layer_types") or []) - {"full_attention"})
    differs_by_layer = any(isinstance(value, dict) for value in rope.values())
    if differs_by_layer or rope["rope_type"] not in ("default", "llama3"):
        found.append(f"rope_scaling {rope}")
    return found


def _plain(shape: ModelConfig) -> ModelConfig:
    """The same model, with defaults in the fields that have no effect on it."""
    idle = []
    if not shape.n_expert:
        idle += ["moe_top_k", "moe_every", "moe_norm_gates"]
    if shape.rope_factor == 1:
        idle += _LLAMA_3_ROPE
    if shape.head_dim * shape.n_head == shape.n_embd:
        idle.append("head_width")
    return dataclasses.replace(shape, **{name: getattr(ModelConfig, name) for name in idle})


def read_config(config: Json) -> ModelConfig:
    """The shape that a config.json describes, if model.py can compute that model."""
    theirs = complete(config)
    if refused := _not_implemented(theirs):
        raise UsageError(f"not implemented: {', '.join(refused)}; choose a model without that")
    family = _FAMILIES[theirs.model_type]
    rope = theirs.rope_parameters
    fields: Json = {field: getattr(theirs, key, None) for field, key in family.keys.items()}
    fields |= dict.fromkeys(family.always_on, True)
    fields["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] == "llama3":
        fields |= {field: rope[key] for field, key in _LLAMA_3_ROPE.items()}
    for field, value in fields.items():
        is_positive = isinstance(value, int | float) and value > 0
        if not is_positive and not isinstance(value, bool | None):
            raise UsageError(f"config.json has {family.keys.get(field, field)} = {value!r}: fix it")
    return _plain(ModelConfig(**fields))


# --- Writing one ---------------------------------------------------------------------------------


def _in_every_export(shape: ModelConfig, model_type: str) -> Json:
    """The model's class, and the keys that transformers 5 has renamed, under both names. Version 4
    would silently use its defaults, such as a rotary base of 10,000."""
    scaling = None
    if shape.rope_factor != 1:
        scaling = {key: getattr(shape, field) for field, key in _LLAMA_3_ROPE.items()}
        scaling["rope_type"] = "llama3"
    rope = scaling or {"rope_type": "default"}
    config = {
        "architectures": [_FAMILIES[model_type].architecture],
        "model_type": model_type,
        "rope_parameters": rope | {"rope_theta": shape.rope_theta},
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
    }
    if model_type == "qwen3_moe":
        config["num_experts"] = shape.n_expert
    return config


def as_family(shape: ModelConfig, model_type: str) -> Json:
    """A config.json with as much of the shape as this family can describe."""
    config = _in_every_export(shape, model_type)
    for field, key in [*_DENSE.items(), *_FAMILIES[model_type].keys.items()]:
        config[key] = getattr(shape, field)
    if model_type == "mistral":
        config["sliding_window"] = None
    return config | {"head_dim": shape.head_dim, "hidden_act": "silu", "bos_token_id": None}


def _is_worth_advising(shape: ModelConfig, nearest: ModelConfig) -> bool:
    """Whether to advise the user to train `nearest` in place of `shape`."""
    if nearest.n_expert != shape.n_expert:
        return False
    # With one expert for a token, Mixtral's scaled gates would leave the router untrained.
    return shape.moe_top_k > 1 or nearest.moe_norm_gates == shape.moe_norm_gates


def write_config(shape: ModelConfig, original: Json | None) -> Json:
    """The config that the model was imported with, or else that of the first family that fits.
    A config must read back as exactly this shape, so no field is dropped, not even a user's own."""
    shape = _plain(shape)
    configs = [as_family(shape, model_type) for model_type in _FAMILIES]
    if original:
        configs.insert(0, original | _in_every_export(shape, original["model_type"]))
    advice = {}  # by model_type, the fields that would have to change
    for config in configs:
        try:
            nearest = read_config(config)
        except UsageError:  # such as a Llama whose heads do not divide its width
            continue
        changes = {name: x for name, x in vars(nearest).items() if x != getattr(shape, name)}
        if not changes:
            return config
        if _is_worth_advising(shape, nearest):
            advice[config["model_type"]] = changes
    closest = min(advice, key=lambda model_type: len(advice[model_type]))
    flags = " ".join(cli.as_flags(advice[closest]))
    raise UsageError(
        f"no family of transformers has this model: train with {flags} to export as {closest}"
    )
