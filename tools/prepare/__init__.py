"""Turn text, JSON and Parquet into token shards for `train.py --data`.

A text file is one document, and so is each record. Every document is followed by the tokenizer's
end-of-text (EOS) token. Records in a chat format (messages, ShareGPT, prompt and completion, or
Alpaca) are rendered with the tokenizer's chat template, and get a loss mask that scores only the
assistant's answers.
"""

import argparse
import itertools
import json
import math
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from support.data_files import find_files, names_within
from support.errors import UsageError, one_line_errors
from support.splits import Files, choose_files, describe_split, uses_of
from support.tokenizer import Tokenizer
from support.windows import check_cuts
from tools._common import cli, tokenizing
from tools.prepare import _conversations
from tools.prepare._documents import Document, Reader
from tools.prepare._encoders import ChatEncoder, Encoder, TextEncoder

_MOST_GROUPS = 1000  # of more input files than this, neighbours share their shards
_PROMPTS = ("prompt", "instruction", "input", "question", "query", "problem")  # usual field names

Spans = dict[str, list[range]]  # for "train" and "val", their places in the stream of all tokens


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add = parser.add_argument
    count = cli.within(int, 1)
    length = cli.within(int, 2, 2**24 + 1)
    add("inputs", nargs="+", type=cli.path, metavar="INPUT", help="files or folders")
    add("--tokenizer", required=True, type=os.path.expanduser, help="a hub name, a path or a run")
    add("--out", required=True, type=cli.path, help="the folder to create")
    add("--text-key", help="the field to read (default: a chat format, or else text)")
    add("--end-of-text", metavar="TOKEN", help="(default: the tokenizer's own)")
    add("--seq-len", type=length, help="pack conversations into windows this long")
    add("--val-data", type=cli.path, help="(default: the inputs' validation files)")
    add("--val-tokens", type=count, help="(default: those files, or else 10%% up to 10 million)")
    add("--shard-tokens", type=count, default=10**8, help="(default: 100 million)")
    return parser.parse_args(argv)


def _find_inputs(args: argparse.Namespace) -> tuple[list[Path], list[Path], list[str]]:
    """The training files, the validation files if there are any, and lines that say so."""
    everything = []

    def named(paths: list[Path]) -> Files:
        names: dict[Path, str] = {}
        for path in paths:
            files, all_files = find_files(path, args.out, tokens=False)
            everything.extend(all_files)
            top = path.parent if len(paths) > 1 else path  # one input's own name says nothing
            names |= names_within(top, files)
        return Files(names, uses_of(names.values()))

    train, val = choose_files(named(args.inputs), named([args.val_data] if args.val_data else []))
    both = {file.resolve() for file in train} & {file.resolve() for file in val}
    if both:
        raise UsageError(
            f"{min(both)} would be both trained on and validated on: take it out of "
            "one of the two splits; without validation files, the last 10% are held out"
        )
    return train, val, describe_split(train, val, everything)


def _find_tokenizer(name: str, end_of_text: str | None) -> Tokenizer:
    tokenizer = tokenizing.find(name)
    if tokenizer.about["kind"] != "huggingface":
        raise UsageError(f"{name} reads {tokenizer}: give train.py such data as it is")
    if not end_of_text:
        return tokenizer
    token = tokenizing.parse(tokenizer).token_to_id(end_of_text)
    if token is None:
        raise UsageError(f"{tokenizer} has no token {end_of_text!r}: change --end-of-text")
    return tokenizer._replace(about=tokenizer.about | {"end_of_text": token})


def _warn_of_dropped_prompt(first: Document, key: str) -> None:
    """Reading one field of a question and answer record would train on answers alone."""
    record = first.record or {}
    content = _conversations.decoded(record.get(key))
    prompts = [name for name in _PROMPTS if name != key and record.get(name)]
    # A prompt is often a copy of text that the content has too.
    dropped = [name for name in prompts if repr(record[name])[1:-1] not in repr(content)]
    if content and dropped:
        cli.warn(
            f"{first.place}: only {key!r} is read, and not {dropped[0]!r}; "
            f"for both, give no --text-key, and name the fields {_conversations.FORMATS}"
        )


def _choose_encoder(args: argparse.Namespace, tokenizer: Tokenizer, first: Document) -> Encoder:
    """The first document decides whether the input is plain text or chat data."""
    record = first.record or {}
    dtype = "<u2" if tokenizer.about["size"] <= 1 << 16 else "<u4"
    if args.text_key is None and _conversations.is_conversation(record):
        return ChatEncoder(tokenizer, None, dtype, args.seq_len)
    if args.text_key and first.record is None:
        cli.warn(f"{first.place} is read as plain text, so --text-key has no effect on it")
    key = args.text_key or "text"
    _warn_of_dropped_prompt(first, key)
    if _conversations.holds_messages(record.get(key)):
        return ChatEncoder(tokenizer, key, dtype, args.seq_len)
    if args.seq_len:
        raise UsageError(
            f"--seq-len packs conversations, and {first.place} is text: leave it out, "
            f"or name the fields {_conversations.FORMATS} and give no --text-key"
        )
    return TextEncoder(tokenizer, key, dtype)


def _group(train: list[Path], val: list[Path]) -> list[list[Path]]:
    """The files that are tokenized together: the two splits, or else each file by itself, since
    each then gives its end to validation."""
    if val:
        return [train, val]
    size = math.ceil(len(train) / _MOST_GROUPS)
    return [train[first : first + size] for first in range(0, len(train), size)]


def _first_document(groups: list[Iterator[Document]]) -> Document | None:
    """It is put back, as a pipe cannot be read twice."""
    for number, documents in enumerate(groups):
        if first := next(documents, None):
            groups[number] = itertools.chain([first], documents)
            return first
    return None


def _write_stream(
    stream: Path, groups: list[Iterator[Document]], encoder: Encoder, reader: Reader
) -> list[range]:
    """Write all tokens to one file. Returns each group's place in it."""
    progress = cli.Progress(0, "tokens")
    places = []
    with open(stream, "wb") as file:
        for documents in groups:
            start = progress.done
            for tokens in encoder.tokenize(documents):
                file.write(tokens.tobytes())
                progress.add(len(tokens), min(reader.share, 0.99))
            places.append(range(start, progress.done))
    progress.add(0, share=1.0)
    return places


def _hold_out_ends(places: list[range], encoder: Encoder, val_tokens: int | None) -> Spans:
    """Each group gives its part of the validation tokens from its end. Conversations are not
    divided, so one that gives more than its part leaves less for the next to give."""
    total = places[-1].stop
    wanted = val_tokens or min(total // 10, 10**7)
    spans: Spans = {"train": [], "val": []}
    taken = 0
    for place in places:
        owed = max(0, wanted * place.stop // max(1, total) - taken)
        cut = max(place.start, encoder.boundary(place.stop - owed))
        spans["train"].append(range(place.start, cut))
        spans["val"].append(range(cut, place.stop))
        taken += place.stop - cut
    return spans


def _choose_spans(
    args: argparse.Namespace, encoder: Encoder, places: list[range], has_val_files: bool
) -> Spans:
    if has_val_files:
        train, val = places
        if args.val_tokens:
            val = range(val.start, encoder.boundary(min(val.stop, val.start + args.val_tokens)))
        spans = {"train": [train], "val": [val]}
    else:
        spans = _hold_out_ends(places, encoder, args.val_tokens)

    remedy = "add data, or lower --seq-len" if args.seq_len else "add data"
    if not any(spans["train"]):
        if args.val_tokens and not has_val_files:
            remedy += ", or lower --val-tokens"
        raise UsageError(f"the tokens are too few to split, with none for training: {remedy}")
    if not any(spans["val"]):
        if args.val_tokens:
            remedy += ", or raise --val-tokens"
        raise UsageError(f"the tokens are too few to split, with none for validation: {remedy}")
    return spans


def _name_shards(spans: Spans, size: int) -> dict[str, range]:
    shards = {}
    for split, some in spans.items():
        pieces = [span[at : at + size] for span in some for at in range(0, len(span), size)]
        for number, piece in enumerate(pieces):
            shards[f"{split}_{number:05d}.npy"] = piece
    return shards


def _map(stream: Path, span: range, dtype: np.dtype) -> np.memmap:
    return np.memmap(stream, dtype, "r", span.start * dtype.itemsize, len(span))


def _carve(stream: Path, shards: dict[str, range], dtype: np.dtype) -> None:
    """Move the stream into .npy files from its end, so that the disk never holds it twice."""
    for name in sorted(shards, key=lambda name: -shards[name].start):
        np.save(stream.with_name(name), _map(stream, shards[name], dtype))
        os.truncate(stream, shards[name].start * dtype.itemsize)
    os.remove(stream)


@one_line_errors(if_out_of_memory="divide very long records, or save them as JSON Lines")
def _prepare(argv: Sequence[str]) -> None:
    args = _parse(argv)
    train, val, notes = _find_inputs(args)
    reader = Reader(train + val, args.text_key)
    groups = [reader.documents(files) for files in _group(train, val)]
    with cli.new_folder(args.out) as folder:
        tokenizer = _find_tokenizer(args.tokenizer, args.end_of_text)
        first = _first_document(groups)
        if first is None:
            raise UsageError(f"{train[0]} has no records: give a file that has some")
        encoder = _choose_encoder(args, tokenizer, first)
        if len(train + val) > 1 or args.inputs[0].is_dir():
            print(*notes, sep="\n", flush=True)

        stream = folder / "tokens.partial"
        places = _write_stream(stream, groups, encoder, reader)
        if isinstance(encoder, ChatEncoder) and args.seq_len:
            check_cuts(args.inputs[0], np.array(encoder.lengths), args.seq_len)
        for line in encoder.report():
            print(line)

        spans = _choose_spans(args, encoder, places, has_val_files=bool(val))
        window = args.seq_len or 1
        shards = _name_shards(spans, max(1, args.shard_tokens // window) * window)
        for name, content in tokenizer.files.items():
            (folder / name).write_bytes(content)
        about = tokenizer.about
        if not args.end_of_text:
            about = about | {"end_of_text": encoder.end_of_text}
        checksums = {x: zlib.crc32(_map(stream, shards[x], encoder.dtype).data) for x in shards}
        dataset = {
            "tokenizer": about,
            "shards": list(shards),
            "seq_len": args.seq_len,
            "has_val_files": bool(val),
            "checksums": checksums,
        }
        # The list of shards is written first, so that train.py refuses a folder that lacks one.
        (folder / "dataset.json").write_text(json.dumps(dataset, indent=1))
        _carve(stream, shards, encoder.dtype)

    n_train, n_val = (sum(map(len, some)) for some in spans.values())
    flags = f"--data {args.out}"
    if args.seq_len:
        flags += f" --seq-len {args.seq_len}"
    print(f"{n_train:,} training and {n_val:,} validation tokens; use {flags}")


def main() -> NoReturn:
    cli.run(lambda: _prepare(sys.argv[1:]))
