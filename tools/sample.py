"""Stream text from a checkpoint of any layout, in one process."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch

import checkpoint
from model import Transformer
from support.errors import UsageError
from support.tokenizer import Tokenizer
from tools._common import cli, eos_tokens, loading, tokenizing
from tools._common.loading import load_model


def generate(
    model: Transformer, prompt: list[int], size: int, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """Tokens without end, all below `size`: a model's other rows only pad its table. When the
    context is full, its older half is dropped, as dropping one token would outdate the cache."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(seed)
    context, cache = prompt[-model.seq_len :], {}  # type: list[int], dict
    while True:
        unseen = torch.tensor([context[-1:] if cache else context], device=device)
        logits = model(unseen, cache)[0, -1, :size].cpu().double()
        logits, tokens = logits.topk(min(top_k or len(logits), len(logits)))
        if temperature == 0:
            token = int(tokens[0])
        else:
            probabilities = ((logits - logits[0]) / temperature).softmax(-1)
            token = int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
        yield token
        context.append(token)
        if len(context) > model.seq_len:
            context, cache = context[-max(1, model.seq_len // 2) :], {}


def _chat_prompt(tokenizer: Tokenizer, system: str | None, question: str) -> list[int]:
    if not tokenizing.chat_template(tokenizer):
        raise UsageError(f"{tokenizer} has no chat template: give a --tokenizer with one")
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": question})
    renderer = tokenizing.chat_tokenizer(tokenizer)
    try:
        text = renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except (cli.need("jinja2").TemplateError, ValueError, TypeError) as error:
        remedy = "fix the template" if system is None else "leave out --system"
        raise UsageError(f"{tokenizer}'s chat template fails ({error}): {remedy}") from None
    text = os.fsencode(text).decode(errors="replace")  # an argument can be any bytes
    return renderer.encode(text, add_special_tokens=False)  # the template has written them


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, count = parser.add_argument, cli.within(int, 0)
    add("run", type=cli.path, help="a run's folder, or a checkpoint's")
    add("--prompt", default="", help="the text to go on from")
    add("--chat", action="store_true", help="answer --prompt, as a user's message")
    add("--system", help="the system message, for --chat")
    add("--max-tokens", type=count, default=400, help="stop after this many")
    add("--temperature", type=cli.within(float, 0), default=0.8, help="0 is greedy")
    add("--top-k", type=count, default=50, help="0 is every token")
    add("--seed", type=count, default=0, help="of the random choices")
    add(
        "--tokenizer",
        type=os.path.expanduser,
        help="a name or a path, if the run's data named none",
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: cuda if it works")
    args = parser.parse_args(argv)
    if args.chat and not args.prompt:
        raise UsageError("--chat needs something to answer: give --prompt")
    if args.system is not None and not args.chat:
        raise UsageError("--system is a chat's first message: add --chat")
    return args


def _sample(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with checkpoint.reading(args.run) as path:
        manifest = checkpoint.read_manifest(path)
        tokenizer = tokenizing.find(args.tokenizer or str(path))
        codec = tokenizing.Codec(tokenizer)
        if args.chat:
            prompt = _chat_prompt(tokenizer, args.system, args.prompt)
        else:
            prompt = codec.encode(args.prompt)
        if max(prompt) >= (size := manifest["model"]["vocab_size"]):
            problem = f"the prompt has token {max(prompt)}, and the model only {size} tokens"
            raise UsageError(f"{problem}: change it, or give the --tokenizer of the run's data")
        model = load_model(path, loading.choose_device(args.device))
    if args.tokenizer and codec.size > size:
        cli.warn(f"{tokenizer} has {codec.size} tokens, and the model only {size}")
    if len(prompt) > model.seq_len:
        cli.warn(f"the model sees only the last {model.seq_len} tokens")
    tokens = generate(model, prompt, codec.size, args.temperature, args.top_k, args.seed)
    ends = eos_tokens.Ends(tokenizer, loading.imported(manifest)).all()
    tokens = itertools.takewhile(lambda token: token not in ends, tokens)
    pieces = codec.decode(prompt, itertools.islice(tokens, args.max_tokens))
    for text in itertools.chain(["" if args.chat else args.prompt], pieces, ["\n"]):
        print(text, end="", flush=True)


def main() -> NoReturn:
    cli.run(lambda: _sample(sys.argv[1:]))


if __name__ == "__main__":
    main()
