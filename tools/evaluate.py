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
from support.config.flags import Config, Parser
from support.data import dataset, discovery
from support.data.dataset import Tokens
from support.data.tokenizer import Tokenizer
from support.errors import UsageError
from support.runtime import manifests
from tools._common import cli, loading, tokenizing

_BATCH = 2048  # tokens at a time, or one longer window
_COMPANIONS = ("dataset.json", "meta.pkl", "status.json", "metrics.jsonl")  # of data and of runs


def _batches(tokens: Tokens, seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray, list]]:
    """Windows, their loss masks and their documents. Every token but the first is a target once."""
    whole, size = tokens.n_windows(seq_len), max(1, _BATCH // seq_len)
    for first in range(0, whole, size):
        numbers = range(first, min(first + size, whole))
        starts = tokens.document_starts(numbers, seq_len)
        yield tokens.windows(numbers, seq_len), tokens.scored(numbers, seq_len), starts
    if n := tokens.length - 1 - whole * seq_len:
        rest = tokens.after(whole * seq_len)
        yield rest.windows([0], n), rest.scored([0], n), rest.document_starts([0], n)


@torch.no_grad()
def _sum_losses(model: Transformer, tokens: Tokens) -> tuple[float, int]:
    """The scored targets' summed cross-entropy and their number, with no auxiliary loss."""
    total, count, device = 0.0, 0, next(model.parameters()).device
    progress = cli.Progress(tokens.length - 1, "tokens")
    for windows, scored, starts in _batches(tokens, model.seq_len):
        padding = (0, 0), (0, model.seq_len - scored.shape[1])  # unscored, and seen by no target
        batch = model.batch(
            torch.from_numpy(np.pad(windows, padding)).to(device),
            torch.from_numpy(np.pad(scored, padding)).to(device),
        )
        batch.document_starts, x = starts, None
        for layer in model.layers:
            x, _ = layer(x, batch)
        total += dict(batch.reports[model.layers[-1]])["loss"].item()
        count += int(scored.sum())
        progress.add(scored.size)
    return total, count


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("run", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument(
        "--data", required=True, nargs="+", type=Path, metavar="PATH", help="text or tokens"
    )
    parser.add_argument("--seq-len", type=int, help="(default: the run's, or packed data's own)")
    parser.add_argument("--token-dtype", choices=["uint16", "uint32"], help="as for train.py")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the result there too")
    args = parser.parse_args(argv)
    if args.seq_len is not None and args.seq_len < 1:
        raise UsageError(f"--seq-len is {args.seq_len}, but must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UsageError(f"cannot write {args.json}: give --json a file in a folder that exists")
    return args


def _protect_inputs(args: argparse.Namespace, path: Path) -> None:
    """Refuse a --json that is, under any name, a file of the data or of the run."""
    data, _ = discovery.find_all(args.data, Path(args.run))
    inputs = [*data, *(file.with_suffix(".idx") for file in data), *path.iterdir()]
    for folder in {Path(args.run), *(file.parent for file in data)}:
        inputs += [folder / name for name in (*_COMPANIONS, *tokenizing.FILES)]
    if any(file.exists() and file.samefile(args.json) for file in inputs):
        raise UsageError(f"--json would overwrite the input {args.json}: give it another file")


def _open_data(
    args: argparse.Namespace, path: Path, manifest: dict[str, Any]
) -> tuple[Tokens, int]:
    """The tokens, checked against the model as --init-from would, and the length of a window."""
    vocab_size = manifest["model"]["vocab_size"]
    cfg = Config(
        data=str(args.data[0]),
        token_dtype=args.token_dtype,
        vocab_size=vocab_size,
        init_from=args.run,
        out_dir=args.run,
        seq_len=manifest["config"]["seq_len"],
        mask_documents=manifest["config"].get("mask_documents", False),
    )
    tokenizer = Tokenizer.load(manifest["tokenizer"], path)
    tokens, seq_len = dataset.open_whole(cfg, args.data, tokenizer, args.seq_len)
    if tokens.length < 2:
        raise UsageError(f"{cfg.data} has {tokens.length} token(s), and a loss needs 2: give more")
    return tokens, min(seq_len, tokens.length - 1)


def _evaluate(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with checkpoint.reading(args.run) as path:
        manifest = checkpoint.read_manifest(path)
        if args.json and args.json.exists():
            _protect_inputs(args, path)
        tokens, seq_len = _open_data(args, path, manifest)
        model = loading.load_model(path, loading.choose_device(args.device), seq_len)
    for note in tokens.notes:
        print(note, file=sys.stderr)
    if seq_len > (context := manifests.longest_context(manifest)):
        cli.warn(f"the model was trained on {context} tokens at a time, not {seq_len}")

    total, count = _sum_losses(model, tokens)
    if not count:
        raise UsageError(f"{args.data[0]} has no scored token: give data with answers in it")
    loss, step = total / count, manifest["state"]["step"]
    perplexity = math.exp(min(loss, 700))  # past that it overflows, and JSON has no infinity
    print(
        f"loss {loss:.6f}  perplexity {perplexity:.6g}  "
        f"({count:,} tokens in windows of {seq_len}, at step {step})"
    )
    if args.json:
        result = {"loss": loss, "perplexity": perplexity, "tokens": count}
        cli.write_json(args.json, result | {"seq_len": seq_len, "step": step})


def main() -> NoReturn:
    cli.run(lambda: _evaluate(sys.argv[1:]))


if __name__ == "__main__":
    main()
