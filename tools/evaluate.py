"""The loss and the perplexity of a checkpoint of any layout, on all of some data."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

import checkpoint
from model import Transformer
from support import UsageError, data, run_record, token_files
from support.data import Sequences, Tokens
from support.token_files import Tokenizer
from tools._common import cli, loading, tokenizing

_BATCH = 2048  # tokens at a time, or one longer window
_COMPANIONS = ("dataset.json", "meta.pkl", "status.json", "metrics.jsonl")  # of data and of runs


def _batches(tokens: Tokens, seq_len: int) -> Iterator[Sequences]:
    """Every token but the first is a target once. The last window is filled up with unscored ones,
    which no target sees."""
    starts, size = range(0, tokens.length - 1, seq_len), max(1, _BATCH // seq_len)
    for first in range(0, len(starts), size):
        some = starts[first : first + size]
        rows = np.zeros((len(some), seq_len + 1), token_files.marked("i8"))
        for row, start in zip(rows, some, strict=True):
            row[: tokens.length - start] = tokens.read(start, min(len(row), tokens.length - start))
        yield Sequences.of(rows, bool(tokens.marks))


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
        progress.add(min(scored.numel(), progress.total - progress.done))
    return total, count


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add, length = parser.add_argument, cli.within(int, 1)
    add("run", metavar="RUN_OR_CHECKPOINT")
    add("--data", required=True, nargs="+", type=Path, metavar="PATH", help="text or tokens")
    add("--seq-len", type=length, help="(default: the run's, or packed data's own)")
    add("--token-dtype", choices=["uint16", "uint32"], help="as for train.py")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--json", type=cli.new_file, metavar="FILE", help="write the result there too")
    return parser.parse_args(argv)


def _protect_inputs(args: argparse.Namespace, files: list[Path], path: Path) -> None:
    """Refuse a --json that is, under any name, a file of the data or of the run."""
    inputs = [*files, *(file.with_suffix(".idx") for file in files), *path.iterdir()]
    for folder in {Path(args.run), *(file.parent for file in files)}:
        inputs += [folder / name for name in (*_COMPANIONS, *tokenizing.FILES)]
    if any(file.exists() and file.samefile(args.json) for file in inputs):
        raise UsageError(f"--json would overwrite the input {args.json}: give it another file")


def _find_files(args: argparse.Namespace) -> list[Path]:
    """Those that train.py's --data would find, each once, with none held out."""
    found = [token_files.find_files(path, Path(args.run), tokens=True) for path in args.data]
    files = [file for roles in found for file in roles if roles[file] != "other"]
    owners = {file.resolve(): file for file in sorted(files, key=Path.is_symlink)[::-1]}
    return [file for file in dict.fromkeys(files) if owners[file.resolve()] == file]


def _open_data(args: Any, files: list[Path], path: Path, manifest: dict) -> tuple[Tokens, int]:
    """The tokens, checked against the model as --init-from would, and the length of a window."""
    cfg = run_record.old_config(manifest)
    cfg.token_dtype, cfg.vocab_size = args.token_dtype, manifest["model"]["vocab_size"]
    sources = data.open_files(cfg, files)
    tokenizer = data.choose_tokenizer(cfg, sources, Tokenizer.load(manifest["tokenizer"], path))
    cfg.seq_len = args.seq_len or sources[0].seq_len or cfg.seq_len
    if (tokens := Tokens(sources, cfg)).length < 2:
        raise UsageError(f"{files[0]} has {tokens.length} token(s), and a loss needs 2: give more")
    if cfg.mask_documents and not tokens.marks:
        tokens.end_of_text = tokenizer.end_of_text
    if tokens.marks == ("scored",):
        cli.warn("these conversations see each other: run tools.prepare again")
    return tokens, min(cfg.seq_len, tokens.length - 1)


def _evaluate(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with checkpoint.reading(args.run) as path:
        manifest, files = checkpoint.read_manifest(path), _find_files(args)
        if args.json and args.json.exists():
            _protect_inputs(args, files, path)
        tokens, seq_len = _open_data(args, files, path, manifest)
        model = loading.load_model(path, loading.choose_device(args.device), seq_len)
    print(f"evaluating: {token_files.listed(files)}", file=sys.stderr)
    if seq_len > (context := run_record.longest_context(manifest)):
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
