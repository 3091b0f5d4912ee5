"""Turn text, JSON and Parquet into token shards for `train.py --data`.

A text file is one document, and so is each record. Every document is followed by the tokenizer's
end-of-text (EOS) token. Records in a chat format (messages, ShareGPT, prompt and completion, or
Alpaca) are rendered with the tokenizer's chat template, and get a loss mask that scores only the
assistant's answers.
"""

import argparse
import itertools
import json
import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from support.errors import UsageError
from support.splits import find_splits
from support.tokenizer import Tokenizer
from support.windows import check_cuts
from tools._common import cli, tokenizing
from tools.prepare import _conversations
from tools.prepare._documents import Document, Reader
from tools.prepare._encoders import ChatEncoder, Encoder, TextEncoder

_MAX_SEQ_LEN = 1 << 24
_PROMPTS = ("prompt", "instruction", "input", "question", "query", "problem")  # usual field names


def _warn_of_dropped_prompt(first: Document, key: str) -> None:
    """Reading one field of a question and answer record would train on answers alone."""
    record = first.record or {}
    content = _conversations.decoded(record.get(key))
    for name in filter(record.get, _PROMPTS):  # often a copy of text that `content` has too
        if content and name != key and repr(record[name])[1:-1] not in repr(content):
            remedy = f"for both, give no --text-key, and name the fields {_conversations.FORMATS}"
            return cli.warn(f"{first.place}: only {key!r} is read, and not {name!r}; {remedy}")


def _choose_encoder(args: argparse.Namespace, tokenizer: Tokenizer, first: Document) -> Encoder:
    """The first document decides whether the input is plain text or chat data."""
    record, key = first.record or {}, args.text_key
    dtype = "<u2" if tokenizer.about["size"] <= 1 << 16 else "<u4"
    if key is None and _conversations.is_conversation(record):
        return ChatEncoder(tokenizer, None, dtype, args.seq_len)
    key = key or "text"
    if args.text_key and first.record is None:
        cli.warn(f"{first.place} is read as plain text, so --text-key has no effect on it")
    _warn_of_dropped_prompt(first, key)
    if _conversations.holds_messages(record.get(key)):
        return ChatEncoder(tokenizer, key, dtype, args.seq_len)
    if args.seq_len:
        remedy = f"leave it out, or name the fields {_conversations.FORMATS} and give no --text-key"
        raise UsageError(f"--seq-len packs conversations, and {first.place} is text: {remedy}")
    return TextEncoder(tokenizer, key, dtype)


def _map(stream: Path, span: range, dtype: np.dtype) -> Any:
    return np.memmap(stream, dtype, "r", span.start * dtype.itemsize, len(span))


def _carve(stream: Path, shards: dict[str, range], dtype: np.dtype) -> None:
    """Move the stream into .npy files from its end, so that the disk never holds it twice."""
    for name, span in reversed(shards.items()):
        np.save(stream.with_name(name), _map(stream, span, dtype))
        os.truncate(stream, span.start * dtype.itemsize)
    os.remove(stream)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__)
    add, count, length = parser.add_argument, cli.within(int, 1), cli.within(int, 2, 2**24 + 1)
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


def _find_tokenizer(name: str, end_of_text: str | None) -> Tokenizer:
    tokenizer = tokenizing.find(name)
    if tokenizer.about["kind"] != "huggingface":
        raise UsageError(f"{name} reads {tokenizer}: give train.py such data as it is")
    if end_of_text:
        tokenizer.about["end_of_text"] = tokenizing.parse(tokenizer).token_to_id(end_of_text)
        if tokenizer.about["end_of_text"] is None:
            raise UsageError(f"{tokenizer} has no token {end_of_text!r}: change --end-of-text")
    return tokenizer


def _choose_spans(args: Any, encoder: Encoder, cut: int, count: int, val_files: bool) -> dict:
    """Each split's range in the stream, in which the training files' tokens end at `cut`."""
    if not val_files:
        cut = encoder.boundary(count - (args.val_tokens or min(count // 10, 10**7)))
    elif args.val_tokens:
        count = encoder.boundary(min(count, cut + args.val_tokens))
    if not 0 < cut < count:
        empty, change = ("training", "lower") if cut <= 0 else ("validation", "raise")
        remedy = "add data"
        if args.val_tokens and count and not (val_files and cut <= 0):
            remedy += f", or {change} --val-tokens"
        if args.seq_len:
            remedy += ", or lower --seq-len"
        raise UsageError(f"the tokens are too few to split, with none for {empty}: {remedy}")
    return {"train": range(cut), "val": range(cut, count)}


def _prepare(argv: Sequence[str]) -> None:
    args = _parse(argv)
    train, val, notes = find_splits(args.inputs, args.val_data, args.out, False, released=False)
    reader = Reader(train + val, args.text_key)
    with cli.new_folder(args.out) as folder:
        tokenizer = _find_tokenizer(args.tokenizer, args.end_of_text)
        documents = reader.documents(train)
        if not (first := next(documents, None)):
            raise UsageError(f"{train[0]} has no records: give a file that has some")
        encoder = _choose_encoder(args, tokenizer, first)
        if len(train + val) > 1 or args.inputs[0].is_dir():
            print(*notes, sep="\n", flush=True)

        partial = folder / "tokens.partial"
        progress, ends = cli.Progress(0, "tokens"), []
        with open(partial, "wb") as file:
            for split in itertools.chain([first], documents), reader.documents(val):
                for tokens in encoder.tokenize(split):
                    file.write(tokens.tobytes())
                    progress.add(len(tokens), min(reader.share, 0.99))
                ends.append(progress.done)
        progress.add(0, share=1.0)
        if isinstance(encoder, ChatEncoder) and args.seq_len:
            check_cuts(args.inputs[0], np.array(encoder.lengths), args.seq_len)
        for line in encoder.report():
            print(line)

        spans = _choose_spans(args, encoder, ends[0], ends[1], bool(val))
        window = args.seq_len or 1
        size = max(1, args.shard_tokens // window) * window
        shards = {
            f"{split}_{number:05d}.npy": span[start : start + size]
            for split, span in spans.items()
            for number, start in enumerate(range(0, len(span), size))
        }
        for name, content in tokenizer.files.items():
            (folder / name).write_bytes(content)
        if not args.end_of_text:
            tokenizer.about["end_of_text"] = encoder.end_of_text
        # The list of shards is written first, so that train.py refuses a folder that lacks one.
        dataset = {"tokenizer": tokenizer.about, "shards": list(shards), "seq_len": args.seq_len}
        dataset["checksums"] = {
            x: zlib.crc32(_map(partial, shards[x], encoder.dtype)) for x in shards
        }
        (folder / "dataset.json").write_text(json.dumps(dataset, indent=1))
        _carve(partial, shards, encoder.dtype)
    sizes = f"{len(spans['train']):,} training and {len(spans['val']):,} validation tokens"
    print(f"{sizes}; use --data {args.out}" + (f" --seq-len {window}" if args.seq_len else ""))


def main() -> NoReturn:
    cli.run(lambda: _prepare(sys.argv[1:]))
