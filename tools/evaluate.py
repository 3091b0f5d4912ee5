"""The loss and the perplexity of a checkpoint of any layout, on held-out data."""

import argparse
import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

import checkpoint
from model import Transformer
from support import data, errors
from support.config import Config
from support.errors import UsageError
from support.loader import Sequences
from support.manifests import longest_context, old_config
from support.probe import check_code
from support.splits import find_files, refuse_tables, roles_of
from support.tokenizer import Tokenizer
from support.windows import Tokens, padding
from tools._common import cli, loading, tokenizing

_BATCH = 2048  # tokens at a time, or one longer window
_COMPANIONS = ("dataset.json", "meta.pkl", "status.json", "metrics.jsonl")  # of data and of runs


def _batches(tokens: Tokens, seq_len: int) -> Iterator[Sequences]:
    """In text, every token but the first is a target once. Padding fills the last window up."""

    def window(number: int) -> np.ndarray:
        if tokens.packs_itself:
            return tokens.window(number)
        row, entries = padding(seq_len + 1), tokens.read(number * seq_len, seq_len + 1)
        row[: len(entries)] = entries
        return row

    numbers = range(
        len(tokens.windows) if tokens.packs_itself else -((1 - tokens.length) // seq_len)
    )
    for first in numbers[:: (size := max(1, _BATCH // seq_len))]:
        yield Sequences.of([*map(window, numbers[first : first + size])], masked=True)


@torch.no_grad()
def _sum_losses(model: Transformer, tokens: Tokens) -> tuple[float, int]:
    """The scored targets' summed cross-entropy and their number, with no auxiliary loss."""
    total, count, device = 0.0, 0, next(model.parameters()).device
    progress = cli.Progress(tokens.length - 1, "tokens")
    for windows, scored, starts, _ in _batches(tokens, model.seq_len):
        batch = model.batch(windows.to(device), scored.to(device))
        batch.document_starts, x = starts, None
        for layer in model.layers:
            x, _ = layer(x, batch)
        total += dict(batch.reports[model.layers[-1]])["loss"].item()
        count += int(scored.sum())
        progress.add(min(int(batch.real.sum()), progress.total - progress.done))
    return total, count


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add, length = parser.add_argument, cli.within(int, 1)
    add("run", type=cli.path, metavar="RUN_OR_CHECKPOINT")
    add("--data", required=True, nargs="+", type=cli.path, metavar="PATH", help="text or tokens")
    add("--seq-len", type=length, help="(default: the run's, or packed data's own)")
    add("--token-dtype", choices=["uint16", "uint32"], help="as for train.py")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--json", type=cli.new_file, metavar="FILE", help="write the result there too")
    return parser.parse_args(argv)


def _protect_inputs(args: argparse.Namespace, files: list[Path], path: Path) -> None:
    """Refuse a --json that is, under any name, a file of the data or of the run."""
    inputs = [*files, *(file.with_suffix(".idx") for file in files), *path.iterdir()]
    for folder in {args.run, *(file.parent for file in files)}:
        inputs += [folder / name for name in (*_COMPANIONS, *tokenizing.FILES)]
    if any(file.exists() and file.samefile(args.json) for file in inputs):
        raise UsageError(f"--json would overwrite the input {args.json}: give it another file")


def _held_out(path: Path, run: Path) -> list[Path]:
    """A folder's validation files, or else its test files, or else all of them."""
    files, _ = find_files(path, run, tokens=True)
    names = {x: str(x.relative_to(path)).lower() if path in x.parents else "" for x in files}
    roles = roles_of(names, released=False)
    val, test = ([x for x in files if roles[x] == role] for role in ("val", "test"))
    return val or test or files


def _find_files(args: argparse.Namespace) -> list[Path]:
    files = [file for path in args.data for file in _held_out(path, args.run)]
    refuse_tables(files)
    owners = {file.resolve(): file for file in sorted(files, key=Path.is_symlink)[::-1]}
    return [file for file in dict.fromkeys(files) if owners[file.resolve()] == file]


def _own_validation(cfg: Config, folder: Path, manifest: dict) -> Tokens | None:
    """Of a folder that the run has trained on, what it held out of the files there."""
    cfg = dataclasses.replace(cfg, val_data=None, mix=None)
    with contextlib.suppress(UsageError):
        corpus = data.open_corpus(cfg, "", str(folder), Fraction(1), manifest)
        if corpus.train.fingerprint in manifest["data"].values():
            return corpus.val
    return None


def _open_data(args: Any, files: list[Path], path: Path, manifest: dict) -> tuple[Tokens, int]:
    """The tokens, checked against the model as --init-from would, and the length of a window."""
    cfg = old_config(manifest)
    cfg.token_dtype, cfg.vocab_size = args.token_dtype, manifest["model"]["vocab_size"]
    sources = data.open_files(cfg, files)
    tokenizer = data.choose_tokenizer(cfg, sources, Tokenizer.load(manifest["tokenizer"], path))
    cfg.seq_len = args.seq_len or sources[0].seq_len or cfg.seq_len
    is_folder = len(args.data) == 1 and args.data[0].is_dir()
    own = is_folder and _own_validation(cfg, args.data[0], manifest)
    if (tokens := own or Tokens(sources, cfg)).length < 2:
        raise UsageError(f"{files[0]} has {tokens.length} token(s), and a loss needs 2: give more")
    if cfg.mask_documents and not tokens.marks:
        tokens.end_of_text = tokenizer.end_of_text
    if not tokens.sources[0].seq_len:  # no longer than the data, as an import's context may be
        cfg.seq_len = min(cfg.seq_len, tokens.length - 1 + tokens.packs_itself)
    return tokens, cfg.seq_len


def _evaluate(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with checkpoint.reading(args.run) as path:
        manifest, files = checkpoint.read_manifest(path), _find_files(args)
        if args.json and args.json.exists():
            _protect_inputs(args, files, path)
        tokens, seq_len = _open_data(args, files, path, manifest)
        if manifest.get("probe", {}).get("inputs", [False])[-1]:  # logits alone show no packing
            check_code(path, manifest)
        model = loading.load_model(path, loading.choose_device(args.device), seq_len)
    names = [f"{'the end of ' * bool(x.skip)}{x.path.name}" for x in tokens.sources if x.length]
    cuts = f"; {tokens.n_cut:,} conversations cut" if tokens.windows and tokens.n_cut else ""
    print(f"evaluating: {errors.listed(names)}{cuts}", file=sys.stderr)
    if seq_len > (context := longest_context(manifest)):
        cli.warn(f"the model was trained on {context} tokens at a time, not {seq_len}")

    total, count = _sum_losses(model, tokens)
    if not count:
        raise UsageError(f"{args.data[0]} has no scored token: give data with answers in it")
    loss, step = total / count, manifest["state"]["step"]
    perplexity = math.exp(min(loss, 700))  # past that it overflows, and JSON has no infinity
    extent = f"{count:,} tokens in windows of {seq_len}, at step {step}"
    print(f"loss {loss:.6f}  perplexity {perplexity:.6g}  ({extent})")
    if args.json:
        result = {"loss": loss, "perplexity": perplexity, "tokens": count}
        cli.write_json(args.json, result | {"seq_len": seq_len, "step": step})


def main() -> NoReturn:
    cli.run(lambda: _evaluate(sys.argv[1:]))


if __name__ == "__main__":
    main()
