"""The transformers architectures that model.py can match: their config.json and tensor names."""

import dataclasses
from typing import Any, NamedTuple

from model import ModelConfig
from support import UsageError

Settings = dict[str, Any]  # a config.json


class _Family(NamedTuple):
    title: str  # of its classes
    defaults: Settings  # what transformers assumes where config.json is silent
    always: dict[str, bool] = {}  # the fields of ModelConfig that all its models have
    keys: dict[str, str] = {}  # ours: theirs, besides `_KEYS`


_KEYS = {
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_size",
    "head_width": "head_dim",
    "ffn_hidden": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
_ROPE_KEYS = {
    "rope_factor": "factor",
    "rope_context": "original_max_position_embeddings",
    "rope_low_turns": "low_freq_factor",
    "rope_high_turns": "high_freq_factor",
}
_DEFAULTS = {
    "num_key_value_heads": None,  # as many as query heads
    "head_dim": None,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_FAMILIES = {  # by model_type; a model exports as the first that has all of it
    "llama": _Family("Llama", {"max_position_embeddings": 2048}),
    "mistral": _Family("Mistral", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": _Family("Qwen2", {"num_key_value_heads": 32}, {"qkv_bias": True}),
    "qwen3": _Family("Qwen3", {"num_key_value_heads": 32, "head_dim": 128}, {"qk_norm": True}),
    "mixtral": _Family(
        "Mixtral",
        _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        keys={"n_expert": "num_local_experts", "moe_top_k": "num_experts_per_tok"},
    ),
    "qwen3_moe": _Family(
        "Qwen3Moe",
        {"num_key_value_heads": 4, "decoder_sparse_step": 1, "norm_topk_prob": False},
        {"qk_norm": True},
        {
            "n_expert": "num_experts",
            "moe_top_k": "num_experts_per_tok",
            "moe_every": "decoder_sparse_step",
            "moe_norm_gates": "norm_topk_prob",
            "ffn_hidden": "moe_intermediate_size",
        },
    ),
}
_IMPLEMENTED: Settings = {  # the only value of each setting that model.py implements
    "attention_bias": False,  # Llama's and Qwen3's is on the output matrix too
    "mlp_bias": False,
    "sliding_window": None,
    "use_sliding_window": False,
    "hidden_act": "silu",
    "is_causal": True,
    "mlp_only_layers": [],
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "quantization_config": None,
}
_IGNORED = {  # these change training, and not the model
    "attention_dropout": "--dropout is on the residual branches",
    "router_jitter_noise": "the router has no noise",
    "output_router_logits": "the balance loss has the weight --moe-aux-coef",
}

# --- From config.json ----------------------------------------------------------------------------


def _complete(config: Settings) -> Settings:
    """Fill in the defaults, and unify the keys that transformers 4 and 5 name differently."""
    kind = config.get("model_type")
    if kind not in _FAMILIES:
        raise UsageError(
            f"model_type {kind!r} is not implemented: choose one of {', '.join(_FAMILIES)}"
        )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    null_counts = ("sliding_window", "num_key_value_heads")  # elsewhere, null means absent
    given = {k: v for k, v in (config | rope).items() if v is not None or k in null_counts}
    config = _DEFAULTS | _FAMILIES[kind].defaults | given
    config["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    if any(isinstance(value, dict) for value in rope.values()):
        config["rope_type"] = "one for each type of layer"
    config.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if experts := config.get("num_experts", config.get("num_local_experts")):
        config["num_experts"] = config["num_local_experts"] = experts
    config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
    if kind.startswith("qwen"):  # it has a window only with use_sliding_window
        config["sliding_window"] = None
    if kind == "qwen2":  # which has its three biases whatever this says
        config["attention_bias"] = False
    return config


def _not_implemented(config: Settings) -> list[str]:
    names = [key for key, ours in _IMPLEMENTED.items() if config.get(key) not in (None, ours)]
    if config.get("decoder_sparse_step", 1) > 1:  # our dense layers are as wide as an expert
        same = config["intermediate_size"] == config["moe_intermediate_size"]
        names += [] if same else ["decoder_sparse_step", "moe_intermediate_size"]
    refused = [f"{name} = {config[name]}" for name in names]
    if others := set(config.get("layer_types") or []) - {"full_attention"}:
        refused.append(f"layer_types ({', '.join(sorted(others))})")
    if config["rope_type"] not in ("default", "llama3"):
        refused.append(f"rope_scaling ({config['rope_type']})")
    return refused


def read_config(config: Settings) -> ModelConfig:
    """A malformed config raises KeyError, TypeError or ValueError."""
    config = _complete(config)
    if refused := _not_implemented(config):
        raise UsageError(f"not implemented: {', '.join(refused)}; choose a model without that")
    family = _FAMILIES[config["model_type"]]
    keys = _KEYS | family.keys | (_ROPE_KEYS if config["rope_type"] == "llama3" else {})
    config["head_dim"] = (
        config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
    )
    kinds: Settings = {field.name: field.type for field in dataclasses.fields(ModelConfig)}
    for ours, theirs in keys.items():
        kind, value = kinds[ours], config[theirs]
        fits = isinstance(value, int | float if kind is float else kind)
        if not fits or (kind is not bool and value <= 0):
            raise ValueError(f"{theirs} = {value!r}")
    fields: Any = {ours: config[theirs] for ours, theirs in keys.items()} | family.always
    return _plain(ModelConfig(**fields))


def context_of(config: Settings) -> int:
    return int(_complete(config)["max_position_embeddings"])


def ignored_settings(config: Settings) -> list[str]:
    return [
        f"training ignores {key} = {config[key]}: {ours}"
        for key, ours in _IGNORED.items()
        if config.get(key)
    ]


def _plain(shape: ModelConfig) -> ModelConfig:
    """The same model, with defaults in the fields that have no effect on it."""
    idle = [] if shape.n_expert else ["moe_top_k", "moe_every", "moe_norm_gates"]
    idle += list(_ROPE_KEYS) if shape.rope_factor == 1 else []
    idle += ["head_width"] if shape.head_dim * shape.n_head == shape.n_embd else []
    return dataclasses.replace(shape, **{name: getattr(ModelConfig, name) for name in idle})


# --- To config.json ------------------------------------------------------------------------------


def _as_family(shape: ModelConfig, kind: str) -> Settings:
    family = _FAMILIES[kind]
    config: Settings = {"architectures": [f"{family.title}ForCausalLM"], "model_type": kind}
    for ours, theirs in [*_KEYS.items(), *family.keys.items()]:
        config[theirs] = getattr(shape, ours)
    config |= {"head_dim": shape.head_dim, "hidden_act": "silu", "bos_token_id": None}
    if "sliding_window" in family.defaults:
        config["sliding_window"] = None
    if shape.rope_factor != 1:
        scaling = {theirs: getattr(shape, ours) for ours, theirs in _ROPE_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3"} | scaling
    return config


def _with_older_keys(config: Settings, shape: ModelConfig) -> Settings:
    """transformers 4 ignores the keys that version 5 renamed, and silently uses its defaults: for
    example, a rotary base of 10,000 in place of the one in `rope_parameters`."""
    older = _as_family(shape, config["model_type"])
    names = [name for name in ("rope_theta", "rope_scaling", "num_experts") if name in older]
    return config | {name: older[name] for name in names if config.get(name) is None}


def _with_rope_theta(config: Settings, theta: float) -> Settings:
    """A run may have changed it. transformers keeps it in one of three places."""
    if _complete(config)["rope_theta"] == theta:
        return config
    nested = [
        key
        for key in ("rope_parameters", "rope_scaling")
        if "rope_theta" in (config.get(key) or {})
    ]
    return (
        config
        | {"rope_theta": theta}
        | {key: config[key] | {"rope_theta": theta} for key in nested}
    )


def write_config(shape: ModelConfig, context: int, original: Settings | None) -> Settings:
    """The config that the model was imported with, or else that of the first family that fits.
    A config must read back as exactly this shape, so no field is dropped, not even a user's own."""
    shape = _plain(shape)
    kinds = [kind for kind in _FAMILIES if bool(_FAMILIES[kind].keys) == bool(shape.n_expert)]
    if shape.n_embd % shape.n_head and not shape.n_expert:
        kinds.remove("llama")  # transformers refuses that, whatever the head's width
    configs = [_with_rope_theta(original, shape.rope_theta)] if original else []
    configs += [_as_family(shape, kind) for kind in kinds]
    misses = []
    for config in configs:
        config = config | {"max_position_embeddings": context}
        theirs = vars(read_config(config))
        differing = [name for name, value in vars(shape).items() if theirs[name] != value]
        if not differing:
            return _with_older_keys(config, shape)
        misses.append((config["model_type"], differing))
    kind, names = min(misses, key=lambda miss: len(miss[1]))
    ours = ", ".join(f"{name} = {getattr(shape, name)}" for name in names)
    also = [f"--{name.replace('_', '-')}" for name in _FAMILIES[kind].always if name not in names]
    flags = " (--moe-every 1 would do)" if names == ["moe_every"] else ""
    raise UsageError(
        f"no family of transformers has this model; the nearest, {' with '.join([kind, *also])}, "
        f"cannot have {ours}{flags}: train without that to export, or use tools.sample"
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
