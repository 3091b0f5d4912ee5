"""The cross-entropy and the perplexity of a checkpoint of any layout, on tokens that neither its
run nor that run's ancestors trained on."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import checkpoint
from checkpoint import Manifest
from model import Batch, Transformer
from support.corpus import open_files
from support.data import check_new_files, choose_tokenizer
from support.data_files import find_files, names_within, without_links
from support.errors import UsageError, listed, one_line_errors
from support.history import PASSAGE, History, history_of, passage_hashes
from support.loader import Sequences
from support.manifests import longest_context, old_config
from support.probe import check_code
from support.splits import Files, uses_of
from support.token_files import Source, read_prepared
from support.tokenizer import Tokenizer
from support.windows import Tokens, padding
from tools._common import cli, loading, tokenizing

_BATCH = 2048  # tokens at a time, or one longer window
_LOGITS = 1 << 26  # at a time
_COMPANIONS = ("dataset.json", "meta.pkl", "status.json", "metrics.jsonl", "launches.jsonl")


# --- Which tokens --------------------------------------------------------------------------------


def _files_to_score(path: Path, args: argparse.Namespace, history: History) -> list[Path]:
    """Of a folder: what the run held out there, or else the validation files, or else the test
    files, or else all of them."""
    files, _ = find_files(path, args.run, tokens=True)
    if not path.is_dir():
        return files
    held_out = set(history.held_out)
    own = []
    for file in files:
        with contextlib.suppress(UsageError, FileNotFoundError):  # then the run has not read it
            (source,) = open_files([file], args.token_dtype)
            if source.identity in held_out and history.untrained(source).length:
                own.append(file)
    if own:
        return own
    prepared = read_prepared(files[0].parent)
    if prepared and not prepared.get("has_val_files"):  # tools.prepare chose the split, not a user
        return files
    names = names_within(path, files)
    named = Files(names, uses_of(names.values()))
    return named.having("val") or named.having("test") or files


def _holds_trained_text(source: Source, owners: dict[int, str]) -> bool:
    """Whether two passages of one trained file are in this one, which may be that file after an
    edit, joined with others, or prepared anew. A single passage may just be boilerplate."""
    hashes = np.array(list(owners), np.int64)
    found: set[int] = set()
    for start in range(0, source.length - PASSAGE + 1, 1 << 20):
        tokens = source.tokens(start, (1 << 20) + PASSAGE - 1)
        found.update(np.intersect1d(passage_hashes(tokens), hashes).tolist())
    return len({owners[passage] for passage in found}) < len(found)


def _check_against_lost_data(new: list[Source], history: History) -> None:
    """Of data that a run of an older format read, and that has changed, only the place is known."""
    lost = {Path(path).resolve() for path in history.lost}
    for source in new:
        path = source.path.resolve()
        if lost & {path, *path.parents}:
            raise UsageError(
                f"the run was trained on data at {source.path} that has changed since, and its "
                "checkpoint is too old to say what it held out: put that data back as it was, "
                "or give files from elsewhere that it never saw"
            )
    if lost and new:
        cli.warn(f"the run's data is no longer as it was at {min(lost)}, so it cannot be compared")


def _untrained_parts(sources: list[Source], history: History) -> list[Source]:
    """Each file without what was trained on. One of which that cannot be told is left out."""
    new = [source for source in sources if source.identity not in history.trained]
    _check_against_lost_data(new, history)
    owners = {passage: file for file, some in history.passages.items() for passage in some}
    in_doubt = {source.path for source in new if owners and _holds_trained_text(source, owners)}
    parts, left_out = [], []
    for source in sources:
        part = history.untrained(source)
        if source.path in in_doubt or (source.length and not part.length):
            left_out.append(source.path)
        else:
            parts.append(part)
    if not parts:
        raise UsageError(
            f"the model was trained on {listed(left_out)}, or on long passages in it: "
            "give the data that its run held out, or text that it never saw"
        )
    if left_out:
        print(f"left out, as the model was trained on it: {listed(left_out)}", file=sys.stderr)
    return parts


def _open_tokens(
    args: argparse.Namespace, files: list[Path], path: Path, manifest: Manifest, history: History
) -> Tokens:
    """The tokens to score, checked against the model as --init-from would check them."""
    cfg = old_config(manifest)
    vocab_size = manifest["model"]["vocab_size"]
    sources = open_files(files, args.token_dtype)
    tokenizer = choose_tokenizer(sources, Tokenizer.load(manifest["tokenizer"], path), vocab_size)
    check_new_files(sources, tokenizer, history)
    sources = _untrained_parts(sources, history)

    first = sources[0]
    # Chat data that does not say where conversations begin is read as its own run read it.
    as_one_text = first.marks == ("scored",) and first.identity in history.trained
    tokens = Tokens(sources, args.seq_len or first.seq_len or cfg.seq_len, as_one_text)
    if tokens.length < 2:
        raise UsageError(f"{files[0]} has {tokens.length} token(s), and a loss needs 2: give more")
    tokens.vocab_size = vocab_size
    if cfg.mask_documents and not tokens.marks:
        tokens.end_of_text = tokenizer.end_of_text
    if not first.seq_len:  # no longer than the data, as an imported model's context may be
        longest = tokens.length if tokens.packs_itself else tokens.length - 1
        tokens.seq_len = min(tokens.seq_len, longest)
    return tokens


def _describe(source: Source) -> str:
    if source.skip:
        return f"{source.path.name} from token {source.skip:,} on"
    return f"all of {source.path.name}"


# --- Their loss ----------------------------------------------------------------------------------


def _rows(tokens: Tokens) -> Iterator[np.ndarray]:
    """In text, every token but the first is a target once. Padding fills the last window up."""
    if tokens.packs_itself:
        yield from map(tokens.window, range(len(tokens.windows)))
        return
    for start in range(0, tokens.length - 1, tokens.seq_len):
        row = padding(tokens.seq_len + 1)
        entries = tokens.read(start, len(row))
        row[: len(entries)] = entries
        yield row


def _cross_entropy(model: Transformer, batch: Batch, targets: Tensor) -> float:
    """The sum over the targets that are not negative. It is taken from the logits, as an edit may
    train on another loss. To bound their memory, the head gets some positions at a time."""
    x = None
    for layer in model.layers[:-1]:
        x, _ = layer(x, batch)
    assert x is not None
    total = 0.0
    size = max(1, _LOGITS // (len(x) * model.cfg.vocab_size))
    for first in range(0, x.shape[1], size):
        some = slice(first, first + size)
        part = dataclasses.replace(
            batch,
            targets=None,  # so the head gives logits
            tokens=batch.tokens[:, some],
            positions=batch.positions[some],
            real=batch.real[:, some],
            all_real=batch.all_real[:, some],
            carry={name: tensor[:, some] for name, tensor in batch.carry.items()},
        )
        logits, _ = model.layers[-1](x[:, some], part)
        logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(logits, targets[:, some].flatten(), ignore_index=-1, reduction="sum")
        total += loss.item()
    return total


@torch.no_grad()
def _sum_losses(model: Transformer, tokens: Tokens) -> tuple[float, int]:
    """The summed cross-entropy of the scored targets, and their number."""
    device = next(model.parameters()).device
    progress = cli.Progress(tokens.length - 1, "tokens")
    rows = _rows(tokens)
    total, count = 0.0, 0
    while some := list(itertools.islice(rows, max(1, _BATCH // tokens.seq_len))):
        windows, scored, starts, _ = Sequences.of(some, masked=True)
        batch = model.batch(windows.to(device), scored.to(device))
        batch.document_starts = starts
        total += _cross_entropy(model, batch, windows[:, 1:].where(scored, -1).to(device))
        count += int(scored.sum())
        progress.add(min(int(batch.real.sum()), progress.total - progress.done))
    return total, count


# --- The command ---------------------------------------------------------------------------------


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add = parser.add_argument
    add("run", type=cli.path, metavar="RUN_OR_CHECKPOINT")
    add("--data", required=True, nargs="+", type=cli.path, metavar="PATH", help="text or tokens")
    add("--seq-len", type=cli.within(int, 1), help="(default: the run's, or packed data's own)")
    add("--token-dtype", choices=["uint16", "uint32"], help="as for train.py")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--json", type=cli.new_file, metavar="FILE", help="write the result there too")
    return parser.parse_args(argv)


def _protect_inputs(args: argparse.Namespace, path: Path) -> None:
    """Refuse a --json that is, under any name, a file of the data or of the run."""
    files = [file for each in args.data for file in find_files(each, args.run, tokens=True)[0]]
    inputs = [*files, *(file.with_suffix(".idx") for file in files), *path.iterdir()]
    for folder in {args.run, *(file.parent for file in files)}:
        inputs += [folder / name for name in (*_COMPANIONS, *tokenizing.FILES)]
    if any(file.exists() and file.samefile(args.json) for file in inputs):
        raise UsageError(f"--json would overwrite the input {args.json}: give it another file")


@one_line_errors(if_out_of_memory="lower --seq-len, or use a --device with more memory")
def _evaluate(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with checkpoint.reading(args.run) as path:
        manifest = checkpoint.read_manifest(path)
        if args.json and args.json.exists():
            _protect_inputs(args, path)
        history = history_of(manifest, list(map(str, args.data)))
        files = [file for each in args.data for file in _files_to_score(each, args, history)]
        tokens = _open_tokens(args, without_links(files), path, manifest, history)
        if manifest.get("probe", {}).get("inputs", [False])[-1]:  # logits alone show no packing
            check_code(path, manifest)
        model = loading.load_model(path, loading.choose_device(args.device), tokens.seq_len)

    sources = [source for source in tokens.sources if source.length]
    which = listed(list(map(_describe, sources)))
    if tokens.windows and tokens.n_cut:
        which += f"; {tokens.n_cut:,} conversations cut"
    context = longest_context(manifest)
    if tokens.seq_len > context:
        cli.warn(f"the model was trained on {context} tokens at a time, not {tokens.seq_len}")

    total, count = _sum_losses(model, tokens)
    if not count:
        raise UsageError(f"{args.data[0]} has no scored token: give data with answers in it")
    loss = total / count
    perplexity = math.exp(min(loss, 700))  # past that it overflows, and JSON has no infinity
    step = manifest["state"]["step"]
    print(
        f"loss {loss:.6f}  perplexity {perplexity:.6g}  "
        f"({count:,} tokens in windows of {tokens.seq_len}, at step {step}: {which})"
    )
    if args.json:
        data = [{"path": str(x.path), "start": x.skip, "stop": x.skip + x.length} for x in sources]
        result = {"loss": loss, "perplexity": perplexity, "tokens": count, "data": data}
        cli.write_json(args.json, result | {"seq_len": tokens.seq_len, "step": step})


def main() -> NoReturn:
    cli.run(lambda: _evaluate(sys.argv[1:]))


if __name__ == "__main__":
    main()
