"""Import and export Llama, Mistral, Mixtral and Qwen models as Hugging Face safetensors."""

import json
import os
from pathlib import Path
from typing import NoReturn

import torch

import checkpoint
from checkpoint import Json
from model import ModelConfig
from support.manifests import longest_context
from support.probe import SOURCE, probe
from support.tokenizer import UNKNOWN, Tokenizer
from tools._common import cli, loading, tokenizing
from tools._common.eos_tokens import EosTokens
from tools._common.tokenizing import GENERATION
from tools.hf import _families, _oracle, _tokenizer, _weights

# These keys of config.json describe the files that a model came in, and not the model.
_STALE = ("torch_dtype", "transformers_version", "auto_map", "_name_or_path", "nanoshard_tokenizer")


def _read_json(path: Path) -> Json:
    return cli.json_object(path.read_bytes(), str(path))


def _import_tokenizer(folder: Path, source: str, config: Json) -> Tokenizer:
    if "nanoshard_tokenizer" in config:  # our own export of a model of bytes or characters
        return Tokenizer(config["nanoshard_tokenizer"])
    signs = (tokenizing.RULES, tokenizing.CONFIG, "tokenizer.model")
    if any((folder / name).exists() for name in signs):
        return tokenizing.from_folder(folder, source)
    return UNKNOWN


def _came_with(folder: Path, config: Json, tokenizer: Tokenizer) -> Json:
    """What an export has to give back. Every fine-tune of this model passes it on."""
    kept = {key: value for key, value in config.items() if key not in _STALE}
    record = {"config": kept, "end_of_text": tokenizer.end_of_text}
    if (folder / GENERATION).exists():  # here too, as there may be no tokenizer to keep it
        record["generation_config"] = _read_json(folder / GENERATION)
    return record


def import_model(source: str, out: str | Path) -> None:
    """Write a hub model, or a local folder of one, as a checkpoint for --init-from."""
    with cli.new_folder(Path(out)) as draft:
        # All that can be refused without the weights is refused before they are downloaded.
        folder = cli.fetch(source, ["config.json", *tokenizing.FILES])
        config = _read_json(folder / "config.json")
        shape = _families.read_config(config)
        weights = _weights.list_weights(shape, config["model_type"])
        _oracle.check_same_computation(shape, config["model_type"])
        tokenizer = _import_tokenizer(folder, source, config)
        for key, reason in _families.IGNORED.items():
            if config.get(key):
                cli.warn(f"training ignores {key} = {config[key]}: {reason}")

        theirs = _families.complete(config)
        if shape.n_expert:  # with transformers' default, for --moe-aux-coef
            config["router_aux_loss_coef"] = theirs.router_aux_loss_coef
        info = {
            "model": vars(shape),
            "config": {"seq_len": theirs.max_position_embeddings},
            "data": {},
            "tokenizer": tokenizer.about,
            "origin": {"imported": _came_with(folder, config, tokenizer)},
            "probe": probe(shape, theirs.max_position_embeddings, 0.0),
        }
        boxes = _weights.files_of_boxes(cli.fetch(source, _weights.FILES), weights)
        checkpoint.write(draft, boxes, info, tokenizer.files | {"model.py": SOURCE})
    count = sum(weight.size for weight in weights)
    print(f"{count:,} parameters, tokenizer {tokenizer}; use --init-from {out}")


def _export_config(manifest: Json, shape: ModelConfig, dtype: str) -> Json:
    config = _families.write_config(shape, loading.imported(manifest).get("config"))
    config["max_position_embeddings"] = longest_context(manifest)
    config["dtype"] = dtype
    config["torch_dtype"] = dtype  # its name in version 4
    # Without this, some versions take any large tokenizer for a faulty one of Mistral's.
    config["transformers_version"] = cli.need("transformers").__version__
    if shape.n_expert and "moe_aux_coef" in manifest["config"]:  # their loss is k times ours
        config["router_aux_loss_coef"] = manifest["config"]["moe_aux_coef"] / shape.moe_top_k
    if manifest["tokenizer"]["kind"] in ("bytes", "characters"):  # so it can be imported again
        config["nanoshard_tokenizer"] = manifest["tokenizer"]
    return config


def export_model(run: Path, out: Path, dtype: str = "float32", shard_mb: float = 5000) -> None:
    """Write a run's newest checkpoint as a folder that transformers loads."""
    with checkpoint.reading(run) as path, cli.new_folder(Path(out)) as folder:
        manifest = checkpoint.verify(path)
        shape = loading.checked_shape(path, manifest)
        config = _export_config(manifest, shape, dtype)
        weights = _weights.list_weights(shape, config["model_type"])
        _oracle.check_same_computation(shape, config["model_type"], longest_context(manifest))

        tokenizer = tokenizing.of_checkpoint(path)
        eos_tokens = EosTokens(tokenizer, loading.imported(manifest))
        config["eos_token_id"] = eos_tokens.for_config()
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        _tokenizer.export(tokenizer, config["model_type"], folder)
        (folder / GENERATION).write_text(json.dumps(eos_tokens.generation_config(), indent=2))
        file_bytes = int(shard_mb * 1e6)
        _weights.to_safetensors(path, weights, folder, getattr(torch, dtype), file_bytes)
    print(f"wrote {out}; load it with transformers.AutoModelForCausalLM.from_pretrained")


def _convert() -> None:
    parser = cli.Parser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    importing = commands.add_parser("import", help="make a checkpoint for --init-from")
    importing.add_argument("source", type=os.path.expanduser, metavar="NAME_OR_FOLDER")
    importing.add_argument("out", type=cli.path, metavar="DIR")
    exporting = commands.add_parser("export", help="make a folder for transformers")
    exporting.add_argument("source", type=cli.path, metavar="RUN_OR_CHECKPOINT")
    exporting.add_argument("out", type=cli.path, metavar="DIR")
    exporting.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    exporting.add_argument(
        "--shard-mb",
        type=cli.within(float, 1e-6),
        default=5000,
        help="largest file (default: 5000)",
    )
    args = parser.parse_args()
    if args.command == "import":
        import_model(args.source, args.out)
    else:
        export_model(args.source, args.out, args.dtype, args.shard_mb)


def main() -> NoReturn:
    cli.run(_convert)
