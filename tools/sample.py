"""Stream text from a checkpoint of any layout, in one process."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch

import checkpoint
import parallel
from model import ModelConfig, Transformer
from tools import _command, _tokenizer
from train import Parser, UsageError


def load_model(path: str | Path, device: str = "cpu") -> Transformer:
    """The model of a run or a checkpoint. Call it on (B, T) tokens to get logits."""
    path = checkpoint.locate(path)
    manifest = checkpoint.verify(path)
    model = Transformer(
        ModelConfig(**manifest["model"]),
        manifest["config"]["seq_len"],
        parallel.Mesh(torch.device(device)),
        dtype=getattr(torch, manifest["dtype"]),
    )
    boxes = [
        checkpoint.Box(f"model.{shard.name}", shard.shape, 0, shard.param.detach().view(-1))
        for shard in parallel.shards_of(model)
    ]
    checkpoint.load(path, manifest, boxes)
    return model.eval()


def generate(
    model: Transformer,
    prompt: list[int],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    vocab_size: int | None = None,  # tokens past it only pad the model's table
    use_cache: bool = True,
) -> Iterator[int]:
    """Tokens without end. When the context is full, its older half is dropped: dropping one token
    at a time would outdate the cache at every step."""
    generator, device = torch.Generator().manual_seed(seed), next(model.parameters()).device
    context, cache = prompt[-model.seq_len :], {}  # type: list[int], dict
    while True:
        unseen = torch.tensor([context[-1:] if cache else context], device=device)
        logits = model(unseen, cache if use_cache else None)[0, -1, :vocab_size].cpu().double()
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


def _sample() -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("run", help="a run's folder, or a checkpoint's")
    parser.add_argument("--prompt", default="", help="the text to go on from")
    parser.add_argument("--max-tokens", type=int, default=400, help="stop after this many")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=50, help="0 is every token")
    parser.add_argument("--seed", type=int, default=0, help="of the random choices")
    parser.add_argument("--tokenizer", help="a name or a path, if the run's data named none")
    args = parser.parse_args()
    for name in ("max_tokens", "temperature", "top_k", "seed"):
        if not 0 <= getattr(args, name) < 2**63:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 0 and below 2^63")

    path = checkpoint.locate(args.run)
    tokenizer = (
        _tokenizer.find(args.tokenizer) if args.tokenizer else _tokenizer.of_checkpoint(path)
    )
    codec = _tokenizer.Codec(tokenizer)
    model = load_model(path, "cuda" if torch.cuda.is_available() else "cpu")
    if codec.size > model.cfg.vocab_size:
        raise UsageError(
            f"{tokenizer} has {codec.size} tokens, and the model {model.cfg.vocab_size}: "
            "give the --tokenizer of its data"
        )
    prompt = codec.encode(args.prompt)
    if len(prompt) > model.seq_len:
        print(f"warning: the model sees only the last {model.seq_len} tokens", file=sys.stderr)
    tokens = generate(
        model,
        prompt,
        temperature=args.temperature,
        top_k=args.top_k,
        seed=args.seed,
        vocab_size=codec.size,
    )
    tokens = itertools.takewhile(lambda token: token != codec.end_of_text, tokens)
    pieces = codec.decode(prompt, itertools.islice(tokens, args.max_tokens))
    for text in itertools.chain([args.prompt], pieces, ["\n"]):
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
        sys.stdout.buffer.flush()


def main() -> NoReturn:
    _command.run(_sample)


if __name__ == "__main__":
    main()
