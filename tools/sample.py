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
from tools._common import cli, loading, tokenizing
from tools._common.codec import codec_of
from tools._common.eos_tokens import EosTokens
from tools._common.loading import load_model


def _works_with_a_cache(model: Transformer, device: torch.device) -> bool:
    """An edit that mixes positions outside attention needs the whole context each time."""
    tokens = torch.arange(min(8, model.seq_len), device=device)[None] * 7 % model.cfg.vocab_size
    whole = model(tokens)
    cache: dict = {}
    stepwise = torch.cat([model(token, cache) for token in tokens.split(1, dim=1)], dim=1)
    tolerance = 0.03 if whole.dtype == torch.bfloat16 else 1e-4
    errors = (stepwise - whole).nan_to_num(0).abs()  # a masked logit is -inf in both
    return bool(errors.max() <= tolerance * whole.nan_to_num(0, 0, 0).abs().max())


def generate(
    model: Transformer, prompt: list[int], size: int, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """Tokens without end, all below `size`: a model's other rows only pad its table. When the
    context is full, its older half is dropped, as dropping one token would outdate the cache."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(seed)
    context = prompt[-model.seq_len :]
    keeps_cache = _works_with_a_cache(model, device)
    cache: dict = {}
    while True:
        if not keeps_cache:
            cache = {}
        unseen = context[-1:] if cache else context
        logits = model(torch.tensor([unseen], device=device), cache)[0, -1, :size]
        n_candidates = min(top_k or size, len(logits))
        logits, candidates = logits.cpu().double().topk(n_candidates)
        if temperature == 0:
            token = int(candidates[0])
        else:
            probabilities = ((logits - logits[0]) / temperature).softmax(-1)
            token = int(candidates[torch.multinomial(probabilities, 1, generator=generator)])
        yield token
        context.append(token)
        if len(context) > model.seq_len:
            kept = max(1, model.seq_len // 2)
            context = context[-kept:]
            cache = {}


def _chat_prompt(tokenizer: Tokenizer, system: str | None, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    renderer = tokenizing.in_transformers(tokenizer)
    try:
        return renderer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except (cli.need("jinja2").TemplateError, ValueError, TypeError) as error:
        remedy = "fix the template" if system is None else "leave out --system"
        raise UsageError(f"{tokenizer}'s chat template fails ({error}): {remedy}") from None


def _text(word: str) -> str:
    """For `type=`. An argument can be any bytes, and a tokenizer takes only characters."""
    return os.fsencode(word).decode(errors="replace")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    count = cli.within(int, 0)
    add("run", type=cli.path, help="a run's folder, or a checkpoint's")
    add("--prompt", type=_text, default="", help="the text to go on from")
    add("--chat", action="store_true", help="answer --prompt, as a user's message")
    add("--system", type=_text, help="the system message, for --chat")
    add("--max-tokens", type=count, default=400, help="stop after this many")
    add("--temperature", type=cli.within(float, 0), default=0.8, help="0 is greedy")
    add("--top-k", type=count, default=50, help="0 is every token")
    add("--seed", type=count, default=0, help="of the random choices")
    add("--tokenizer", type=os.path.expanduser, help="a name or a path, if the data named none")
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
        if args.chat:
            if not tokenizing.chat_templates(tokenizer):
                raise UsageError(f"{tokenizer} has no chat template: give a --tokenizer with one")
            # Chat data has all the added tokens, even if an older checkpoint's vocabulary has not.
            tokenizer = tokenizing.with_added_tokens(tokenizer)
            codec = codec_of(tokenizer)
            prompt = _chat_prompt(tokenizer, args.system, args.prompt)
        else:
            codec = codec_of(tokenizer)
            prompt = codec.encode(args.prompt)
        vocab_size = manifest["model"]["vocab_size"]
        if max(prompt) >= vocab_size:
            raise UsageError(
                f"the prompt has token {max(prompt)}, and the model only {vocab_size} tokens: "
                "change it, or give the --tokenizer of the run's data"
            )
        model = load_model(path, loading.choose_device(args.device))
    if args.tokenizer and codec.size > vocab_size:
        cli.warn(f"{tokenizer} has {codec.size} tokens, and the model only {vocab_size}")
    if len(prompt) > model.seq_len:
        cli.warn(f"the model sees only the last {model.seq_len} tokens")

    eos_tokens = EosTokens(tokenizer, loading.imported(manifest)).all()
    tokens = generate(model, prompt, codec.size, args.temperature, args.top_k, args.seed)
    tokens = itertools.takewhile(lambda token: token not in eos_tokens, tokens)
    tokens = itertools.islice(tokens, args.max_tokens)
    if not args.chat:
        print(args.prompt, end="", flush=True)
    for text in codec.decode(prompt, tokens):
        print(text, end="", flush=True)
    print(flush=True)


def main() -> NoReturn:
    cli.run(lambda: _sample(sys.argv[1:]))


if __name__ == "__main__":
    main()
