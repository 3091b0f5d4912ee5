"""Import and export Llama and Mixtral models as Hugging Face safetensors."""

import json
from pathlib import Path
from typing import Any, NoReturn

import torch

import checkpoint
import parallel
from model import ModelConfig, Transformer
from tools import _command, _tokenizer
from train import Parser, Tokenizer, UsageError

_CONFIG_KEYS = {  # ours: theirs
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_size",
    "ffn_hidden": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
_EXPERT_KEYS = {"n_expert": "num_local_experts", "moe_top_k": "num_experts_per_tok"}
_DEFAULTS = {  # what transformers assumes where config.json is silent
    "llama": {"rope_theta": 1e4, "rms_norm_eps": 1e-6},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
}
_NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
    "experts.router": "block_sparse_moe.gate",
}


def _their_name(name: str) -> str:
    if not name.startswith("layers."):
        return f"{_NAMES[name]}.weight"
    _, layer, part = name.split(".", 2)
    if part not in _NAMES:
        _, expert, matrix = part.split(".")
        theirs = (
            f"block_sparse_moe.experts.{expert}." + {"gate": "w1", "down": "w2", "up": "w3"}[matrix]
        )
    return f"model.layers.{layer}.{_NAMES.get(part) or theirs}.weight"


def _shards(shape: ModelConfig) -> list[parallel.Shard]:
    """Every parameter's name, shape and role, without the memory. Those whose role is "output"
    are stored here as the transpose of what transformers stores."""
    return parallel.shards_of(Transformer(shape, 1, parallel.Mesh(torch.device("meta"))))


def _read_config(config: dict[str, Any]) -> ModelConfig:
    kind = config.get("model_type")
    if kind not in _DEFAULTS:
        raise UsageError(f"model_type {kind!r} is not implemented: choose a llama or a mixtral")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    heads = config["num_attention_heads"]
    defaults = {"tie_word_embeddings": False, "num_key_value_heads": heads} | _DEFAULTS[kind]
    config = defaults | {key: value for key, value in (config | rope).items() if value is not None}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    implemented = {
        "attention_bias": False,
        "mlp_bias": False,
        "sliding_window": None,
        "hidden_act": "silu",
        "head_dim": config["hidden_size"] // heads,
        "partial_rotary_factor": 1.0,
        "rope_interleaved": False,
        "quantization_config": None,
    }
    refused = [
        f"{key} = {config[key]}" for key, v in implemented.items() if config.get(key, v) != v
    ]
    refused += [f"rope_scaling ({rope_type})"] if rope_type != "default" else []
    if refused:
        raise UsageError(f"not implemented: {', '.join(refused)}; choose a model without that")
    keys = _CONFIG_KEYS | (_EXPERT_KEYS if kind == "mixtral" else {})
    return ModelConfig(**{ours: config[theirs] for ours, theirs in keys.items()})


def _read_weights(folder: Path, shape: ModelConfig) -> list[checkpoint.Box]:
    safetensors, index = _command.need("safetensors"), folder / "model.safetensors.index.json"
    if index.exists():
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    elif (folder / "model.safetensors").exists():
        files = ["model.safetensors"]
    else:
        raise UsageError(f"{folder} has no model.safetensors: save the model again as safetensors")
    theirs: dict[str, torch.Tensor] = {}
    for file in files:
        try:
            theirs |= _command.need("safetensors.torch").load_file(folder / file)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise UsageError(f"cannot read {folder / file} ({error}): get it again") from None

    if shape.tie_embeddings and "lm_head.weight" in theirs:
        head = theirs.pop("lm_head.weight")
        if not torch.equal(head, theirs.setdefault("model.embed_tokens.weight", head)):
            raise UsageError("lm_head differs from embed_tokens: set tie_word_embeddings to false")
    boxes = []
    for shard in _shards(shape):
        tensor = theirs.pop(name := _their_name(shard.name), torch.empty(0, 0))
        tensor = tensor.T if shard.role == "output" else tensor
        if tensor.shape != shard.shape or not tensor.is_floating_point():
            raise UsageError(f"{name} is missing or does not fit config.json: get the model again")
        boxes.append(
            checkpoint.Box(f"model.{shard.name}", shard.shape, 0, tensor.float().flatten())
        )
    if extra := [name for name in theirs if not name.endswith("rotary_emb.inv_freq")]:
        raise UsageError(f"not implemented: the tensor {extra[0]}; choose a model without it")
    return boxes


def import_model(source: str, out: str | Path) -> None:
    """Write a hub model, or a local folder of one, as a checkpoint for --init-from."""
    with _command.new_folder(Path(out)) as draft:
        folder = _command.fetch(source, ["config.json"])  # refuse before the large download
        try:
            config = json.loads((folder / "config.json").read_bytes())
            shape = _read_config(config)
        except (ValueError, KeyError) as error:
            raise UsageError(f"{source}'s config.json is broken at {error}: get it again") from None
        folder = _command.fetch(source, ["model*.safetensors*", *_tokenizer.FILES])
        tokenizer = Tokenizer(config.get("nanoshard_tokenizer", {"kind": "unknown"}))
        if "nanoshard_tokenizer" not in config and (folder / "tokenizer.json").exists():
            tokenizer = _tokenizer.from_folder(folder, source)
        info = {
            "model": vars(shape),
            "config": {"seq_len": config.get("max_position_embeddings", 2048)},
            "data": {},
            "tokenizer": tokenizer.about,
        }
        saver = checkpoint.Checkpointer(draft)
        saver.save(checkpoint.TrainState(), _read_weights(folder, shape), info, tokenizer.files)
        saver.poll(wait=True)
    print(f"{shape.count_parameters():,} parameters, tokenizer {tokenizer}; use --init-from {out}")


def export_model(
    run: str | Path, out: str | Path, dtype: str = "float32", shard_mb: float = 5000
) -> None:
    """Write a run's newest checkpoint as a folder that transformers loads."""
    save_file, path = _command.need("safetensors.torch").save_file, checkpoint.locate(run)
    manifest = checkpoint.read_manifest(path)
    shape = ModelConfig(**manifest["model"])
    if shape.n_expert and shape.moe_every != 1:
        raise UsageError("Mixtral has experts in every layer: only --moe-every 1 can be exported")
    with _command.new_folder(Path(out)) as folder:
        ours = checkpoint.read_tensors(path, prefix="model.")
        files: list[dict[str, torch.Tensor]] = [{}]
        for shard in _shards(shape):
            tensor = ours.pop(f"model.{shard.name}").to(getattr(torch, dtype))
            if files[-1] and sum(t.nbytes for t in [tensor, *files[-1].values()]) > shard_mb * 1e6:
                files.append({})
            tensor = tensor.T.contiguous() if shard.role == "output" else tensor
            files[-1][_their_name(shard.name)] = tensor
        weight_map: dict[str, str] = {}
        for number, tensors in enumerate(files, 1):
            part = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
            save_file(tensors, folder / f"model{part}.safetensors", {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, f"model{part}.safetensors")
        if len(files) > 1:
            total = sum(tensor.nbytes for tensors in files for tensor in tensors.values())
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

        tokenizer = _tokenizer.of_checkpoint(path)
        for name, content in _tokenizer.as_files(tokenizer).items():
            (folder / name).write_bytes(content)
        kind, keys = ("mixtral", _EXPERT_KEYS) if shape.n_expert else ("llama", {})
        config = {
            "architectures": [f"{kind.title()}ForCausalLM"],
            "model_type": kind,
            **{theirs: getattr(shape, name) for name, theirs in (_CONFIG_KEYS | keys).items()},
            "hidden_act": "silu",
            "max_position_embeddings": manifest["config"]["seq_len"],
            "bos_token_id": None,
            "eos_token_id": tokenizer.about.get("end_of_text"),
            "dtype": dtype,
        }
        if tokenizer.about["kind"] in ("bytes", "characters"):  # so that it can be imported again
            config["nanoshard_tokenizer"] = tokenizer.about
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    print(f"wrote {out}; load it with transformers.AutoModelForCausalLM.from_pretrained")


def _convert() -> None:
    parser = Parser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    bring = commands.add_parser("import", help="make a checkpoint for --init-from")
    bring.add_argument("source", metavar="NAME_OR_FOLDER")
    bring.add_argument("out", metavar="DIR")
    give = commands.add_parser("export", help="make a folder for transformers")
    give.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    give.add_argument("out", metavar="DIR")
    give.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    give.add_argument("--shard-mb", type=float, default=5000, help="largest file (default: 5000)")
    args = parser.parse_args()
    if args.command == "import":
        import_model(args.source, args.out)
    else:
        export_model(args.source, args.out, args.dtype, args.shard_mb)


def main() -> NoReturn:
    _command.run(_convert)


if __name__ == "__main__":
    main()
