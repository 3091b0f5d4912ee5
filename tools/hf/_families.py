"""The transformers architectures that model.py can match: their config.json and tensor names."""

import contextlib
import copy
import dataclasses
from typing import Any

from model import ModelConfig
from support.errors import UsageError
from tools._common import cli

Settings = dict[str, Any]  # a config.json

# For each field of ModelConfig, its key in config.json.
_KEYS = dict(vocab_size="vocab_size", n_layer="num_hidden_layers", n_embd="hidden_size")
_KEYS |= dict(n_head="num_attention_heads", n_kv_head="num_key_value_heads", head_width="head_dim")
_KEYS |= dict(ffn_hidden="intermediate_size", tie_embeddings="tie_word_embeddings")
_KEYS |= dict(norm_eps="rms_norm_eps")
_MIXTRAL = _KEYS | dict(n_expert="num_local_experts", moe_top_k="num_experts_per_tok")
_QWEN_MOE = _MIXTRAL | dict(n_expert="num_experts", ffn_hidden="moe_intermediate_size")
_QWEN_MOE |= dict(moe_every="decoder_sparse_step", moe_norm_gates="norm_topk_prob")
_LLAMA_3 = dict(rope_factor="factor", rope_context="original_max_position_embeddings")
_LLAMA_3 |= dict(rope_low_turns="low_freq_factor", rope_high_turns="high_freq_factor")

# By model_type: the title of its classes, its keys, and the switches that all its models have on.
# A model exports as the first family that has all of it.
_FAMILIES: dict[str, tuple[str, dict[str, str], list[str]]] = {
    "llama": ("Llama", _KEYS, []),
    "mistral": ("Mistral", _KEYS, []),
    "qwen2": ("Qwen2", _KEYS, ["qkv_bias"]),
    "qwen3": ("Qwen3", _KEYS, ["qk_norm"]),
    "mixtral": ("Mixtral", _MIXTRAL, []),
    "qwen3_moe": ("Qwen3Moe", _QWEN_MOE, ["qk_norm"]),
}
# model.py implements these only where they are off or absent, and the next only at these values.
_OFF = "attention_bias mlp_bias sliding_window use_sliding_window mlp_only_layers rope_interleaved"
_OFF += " quantization_config"
_ONLY = dict(hidden_act="silu", is_causal=True, partial_rotary_factor=1.0)
IGNORED = {  # these change training, and not the model
    "attention_dropout": "--dropout is on the residual branches",
    "router_jitter_noise": "the router has no noise",
}


def complete(config: Settings) -> Any:
    """transformers' own reading of a config.json, with its defaults and its present names."""
    if (kind := config.get("model_type")) not in _FAMILIES:
        raise UsageError(f"model_type {kind!r} is not implemented: choose {', '.join(_FAMILIES)}")
    given = {k: v for k, v in config.items() if v is not None or k == "sliding_window"}
    make = cli.need("transformers").AutoConfig.for_model
    try:
        return make(**copy.deepcopy(given))
    except Exception as error:  # its checks raise many kinds
        raise UsageError(f"config.json is broken ({cli.first_words(error)}): fix it") from None


def read_config(config: Settings) -> ModelConfig:
    theirs = complete(config)
    (_, keys, always), rope = _FAMILIES[theirs.model_type], theirs.rope_parameters
    settings = theirs.to_dict() | rope
    if "qkv_bias" in always:  # it has its three biases whatever this says
        settings["attention_bias"] = False
    names = [name for name in _OFF.split() if settings.get(name)]
    names += [name for name in _ONLY if settings.get(name) not in (None, _ONLY[name])]
    if settings.get("decoder_sparse_step", 1) > 1:  # our dense layers are as wide as an expert
        is_as_wide = theirs.intermediate_size == theirs.moe_intermediate_size
        names += [] if is_as_wide else ["decoder_sparse_step", "moe_intermediate_size"]
    refused = [f"{name} = {settings[name]}" for name in names]
    refused += sorted(set(settings.get("layer_types") or []) - {"full_attention"})
    if rope["rope_type"] not in ("default", "llama3") or dict in map(type, rope.values()):
        refused.append(f"rope_scaling {rope}")
    if refused:
        raise UsageError(f"not implemented: {', '.join(refused)}; choose a model without that")
    fields: Any = {ours: getattr(theirs, key, None) for ours, key in keys.items()}
    fields |= {ours: rope[key] for ours, key in _LLAMA_3.items() if rope["rope_type"] == "llama3"}
    fields |= dict.fromkeys(always, True) | {"rope_theta": rope["rope_theta"]}
    for ours in (name for name, x in fields.items() if type(x) in (int, float) and x <= 0):
        raise UsageError(f"config.json has {keys.get(ours, ours)} = {fields[ours]}: fix it")
    return _plain(ModelConfig(**fields))


def _plain(shape: ModelConfig) -> ModelConfig:
    """The same model, with defaults in the fields that have no effect on it."""
    idle = [] if shape.n_expert else ["moe_top_k", "moe_every", "moe_norm_gates"]
    idle += list(_LLAMA_3) if shape.rope_factor == 1 else []
    idle += ["head_width"] if shape.head_dim * shape.n_head == shape.n_embd else []
    return dataclasses.replace(shape, **{name: getattr(ModelConfig, name) for name in idle})


def as_family(shape: ModelConfig, kind: str) -> Settings:
    """As much of the shape as this family can say."""
    title, keys, _ = _FAMILIES[kind]
    config: Settings = {"architectures": [f"{title}ForCausalLM"], "model_type": kind}
    config |= {key: getattr(shape, ours) for ours, key in [*_KEYS.items(), *keys.items()]}
    config |= {"head_dim": shape.head_dim, "hidden_act": "silu", "bos_token_id": None}
    return config | ({"sliding_window": None} if kind == "mistral" else {}) | _renamed(shape, kind)


def _renamed(shape: ModelConfig, kind: str) -> Settings:
    """The keys that transformers 5 has renamed, under both names. Version 4 would silently use its
    defaults: for example, a rotary base of 10,000 in place of the one in `rope_parameters`."""
    scaling = {"rope_type": "llama3"} | {key: getattr(shape, x) for x, key in _LLAMA_3.items()}
    older = {"rope_theta": shape.rope_theta, "rope_scaling": scaling}
    if shape.rope_factor == 1:
        scaling, older["rope_scaling"] = {"rope_type": "default"}, None
    older |= {"num_experts": shape.n_expert} if kind == "qwen3_moe" else {}
    return older | {"rope_parameters": scaling | {"rope_theta": shape.rope_theta}}


def write_config(shape: ModelConfig, original: Settings | None) -> Settings:
    """The config that the model was imported with, or else that of the first family that fits.
    A config must read back as exactly this shape, so no field is dropped, not even a user's own."""
    shape, misses = _plain(shape), {}
    configs = [original | _renamed(shape, original["model_type"])] if original else []
    for config in configs + [as_family(shape, kind) for kind in _FAMILIES]:
        with contextlib.suppress(UsageError):  # such as a Llama whose heads do not divide its width
            theirs = vars(read_config(config))
            if theirs == vars(shape):
                return config
            # With one expert for a token, Mixtral's scaled gates would leave the router untrained.
            is_fair = shape.moe_top_k > 1 or theirs["moe_norm_gates"] == shape.moe_norm_gates
            if theirs["n_expert"] == shape.n_expert and (is_fair or not shape.n_expert):
                misses[config["model_type"]] = {
                    k: x for k, x in theirs.items() if x != vars(shape)[k]
                }
    kind = min(misses, key=lambda kind: len(misses[kind]))
    flags = " ".join(cli.as_flags(misses[kind]))
    raise UsageError(
        f"no family of transformers has this model: train with {flags} to export as {kind}"
    )


# --- The tensors' names --------------------------------------------------------------------------


def _block_names(shape: ModelConfig, kind: str, layer: int) -> dict[str, str]:
    names = {
        "attention_norm": "input_layernorm.weight",
        "ffn_norm": "post_attention_layernorm.weight",
    }
    for part in "query", "key", "value", "out":
        names[f"attention.{part}"] = f"self_attn.{part[0]}_proj.weight"
        if shape.qkv_bias and part != "out":
            names[f"attention.{part}_bias"] = f"self_attn.{part[0]}_proj.bias"
        if shape.qk_norm and part in ("query", "key"):
            names[f"attention.{part}_norm"] = f"self_attn.{part[0]}_norm.weight"
    ffn, matrices = "mlp", {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    if kind == "mixtral":
        ffn, matrices = "block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}
    if layer not in shape.expert_layers:
        return names | {f"ffn.{ours}": f"{ffn}.{matrices[ours]}.weight" for ours in matrices}
    names["experts.router"] = f"{ffn}.gate.weight"
    for expert in range(shape.n_expert):
        for ours, theirs in matrices.items():
            names[f"experts.{expert}.{ours}"] = f"{ffn}.experts.{expert}.{theirs}.weight"
    return names


def tensor_names(shape: ModelConfig, kind: str) -> dict[str, str]:
    """Map our name of every tensor in a model of this shape to its name in transformers."""
    names = {"embedding": "model.embed_tokens.weight", "final_norm": "model.norm.weight"}
    if not shape.tie_embeddings:
        names["head"] = "lm_head.weight"
    for layer in range(shape.n_layer):
        for ours, theirs in _block_names(shape, kind, layer).items():
            names[f"layers.{layer}.{ours}"] = f"model.layers.{layer}.{theirs}"
    return names
