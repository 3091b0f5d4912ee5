"""Import and export Llama, Mistral, Mixtral and Qwen models as Hugging Face safetensors."""

import json
import os
from pathlib import Path
from typing import Any, NoReturn

import torch

import checkpoint
from support.manifests import longest_context
from support.probe import SOURCE, probe
from support.tokenizer import UNKNOWN, Tokenizer
from tools._common import cli, eos_tokens, loading, tokenizing
from tools.hf import _families, _oracle, _weights

# These keys of config.json describe the files that a model came in, and not the model.
_STALE = ("torch_dtype", "transformers_version", "auto_map", "_name_or_path", "nanoshard_tokenizer")


def _read_json(path: Path) -> dict[str, Any]:
    return cli.json_object(path.read_bytes(), str(path))


def _import_tokenizer(folder: Path, source: str, config: dict[str, Any]) -> Tokenizer:
    if "nanoshard_tokenizer" in config:
        return Tokenizer(config["nanoshard_tokenizer"])
    if (folder / "tokenizer.json").exists():
        return tokenizing.from_folder(folder, source)
    if (folder / "tokenizer_config.json").exists():
        cli.warn(
            f"{source} has no tokenizer.json, so it gets no tokenizer: let AutoTokenizer save one"
        )
    return UNKNOWN


def import_model(source: str, out: str | Path) -> None:
    """Write a hub model, or a local folder of one, as a checkpoint for --init-from."""
    with cli.new_folder(Path(out)) as draft:
        folder = cli.fetch(source, ["config.json"])  # refuse before the large download
        config = _read_json(folder / "config.json")
        shape, theirs = _families.read_config(config), _families.complete(config)
        weights = _weights.list_weights(shape, config["model_type"])
        _oracle.check_same_computation(shape, config["model_type"])
        for key in filter(config.get, _families.IGNORED):
            cli.warn(f"training ignores {key} = {config[key]}: {_families.IGNORED[key]}")

        folder = cli.fetch(source, ["model*.safetensors*", *tokenizing.FILES])
        tokenizer = _import_tokenizer(folder, source, config)
        imported: Any = {"config": {key: config[key] for key in config if key not in _STALE}}
        if shape.n_expert:  # with transformers' default, for --moe-aux-coef
            imported["config"]["router_aux_loss_coef"] = theirs.router_aux_loss_coef
        imported["end_of_text"] = tokenizer.about.get("end_of_text")
        if (folder / "generation_config.json").exists():  # here too, as there may be no tokenizer
            imported["generation_config"] = _read_json(folder / "generation_config.json")
        info: Any = {"model": vars(shape), "config": {"seq_len": theirs.max_position_embeddings}}
        info |= {"data": {}, "tokenizer": tokenizer.about}
        info |= {"origin": {"imported": imported}}  # every fine-tune of this model passes it on
        info["probe"] = probe(shape, theirs.max_position_embeddings, 0.0)
        files = tokenizer.files | {"model.py": SOURCE}
        checkpoint.write(draft, _weights.files_of_boxes(folder, weights), info, files)
    count = sum(weight.size for weight in weights)
    print(f"{count:,} parameters, tokenizer {tokenizer}; use --init-from {out}")


def _portable(tokenizer: Tokenizer, model_type: str) -> dict[str, bytes]:
    """Make `AutoTokenizer` give the tokens that we trained on, and load in transformers 4 too."""
    before = tokenizing.settings(tokenizer, "tokenizer_config.json")
    config = dict(before)
    # Without a class, transformers uses the model family's, which splits text in its own way.
    # Version 4 does not know the name TokenizersBackend.
    unknown = config.get("tokenizer_class") in (None, "TokenizersBackend")
    if unknown or tokenizing.rebuilt_by_class(tokenizer, model_type):
        config["tokenizer_class"] = tokenizing.GENERIC
    if isinstance(config.get("extra_special_tokens"), list):  # version 4 fails on a list here
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config == before or not tokenizer.files:
        return tokenizer.files
    return tokenizer.files | {"tokenizer_config.json": json.dumps(config, indent=2).encode()}


def export_model(run: Path, out: Path, dtype: str = "float32", shard_mb: float = 5000) -> None:
    """Write a run's newest checkpoint as a folder that transformers loads."""
    with checkpoint.reading(run) as path, cli.new_folder(Path(out)) as folder:
        manifest = checkpoint.read_manifest(path)
        shape, imported = loading.checked_shape(path, manifest), loading.imported(manifest)
        config = _families.write_config(shape, imported.get("config"))
        config["max_position_embeddings"] = longest_context(manifest)
        weights = _weights.list_weights(shape, config["model_type"])
        _oracle.check_same_computation(shape, config["model_type"])
        if shape.n_expert and "moe_aux_coef" in manifest["config"]:  # their loss is k x ours
            config["router_aux_loss_coef"] = manifest["config"]["moe_aux_coef"] / shape.moe_top_k

        tokenizer = tokenizing.of_checkpoint(path)
        ends = eos_tokens.Ends(tokenizer, imported)
        config |= {"eos_token_id": ends.for_config(), "dtype": dtype, "torch_dtype": dtype}
        if tokenizer.about["kind"] in ("bytes", "characters"):  # so that it can be imported again
            config["nanoshard_tokenizer"] = tokenizer.about
        files = _portable(Tokenizer(tokenizer.about, ends.tokenizer_files()), config["model_type"])
        _oracle.check_same_tokens(Tokenizer(tokenizer.about, files), config["model_type"])
        files["config.json"] = json.dumps(config, indent=2).encode()
        generation = ends.generation_config()
        if generation != tokenizing.settings(tokenizer, "generation_config.json"):
            files["generation_config.json"] = json.dumps(generation, indent=2).encode()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        _weights.to_safetensors(path, weights, folder, getattr(torch, dtype), int(shard_mb * 1e6))
    print(f"wrote {out}; load it with transformers.AutoModelForCausalLM.from_pretrained")


def _convert() -> None:
    parser = cli.Parser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    bring = commands.add_parser("import", help="make a checkpoint for --init-from")
    bring.add_argument("source", type=os.path.expanduser, metavar="NAME_OR_FOLDER")
    bring.add_argument("out", type=cli.path, metavar="DIR")
    give = commands.add_parser("export", help="make a folder for transformers")
    give.add_argument("source", type=cli.path, metavar="RUN_OR_CHECKPOINT")
    give.add_argument("out", type=cli.path, metavar="DIR")
    give.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    size = cli.within(float, 1e-6)
    give.add_argument("--shard-mb", type=size, default=5000, help="largest file (default: 5000)")
    args = parser.parse_args()
    if args.command == "import":
        import_model(args.source, args.out)
    else:
        export_model(args.source, args.out, args.dtype, args.shard_mb)


def main() -> NoReturn:
    cli.run(_convert)
