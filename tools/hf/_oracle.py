"""Ask transformers itself whether a converted model would be the same model."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

import parallel
from model import ModelConfig, Transformer
from support import miniatures
from support.errors import UsageError
from support.miniatures import LONG, Miniature
from tools._common import cli
from tools.hf import _families, _weights


@torch.no_grad()
def check_same_computation(shape: ModelConfig, kind: str, context: int = LONG) -> None:
    """Compare the logits on the miniatures, which have the model's real heads and, between them,
    all of its real sizes. A longer `context` is followed past a window of 4,096 positions."""
    longest = min(max(context, LONG), 2 * LONG)
    for miniature in _runnable(shape):
        if miniature.length == LONG:
            miniature = miniature._replace(length=longest)
        if not _is_same(miniature, kind):
            raise UsageError(
                f"model.py does not compute what transformers' {kind} does: "
                "undo the edit to convert, or use tools.sample"
            )


def _runnable(shape: ModelConfig) -> list[Miniature]:
    """Those of the first budget with which the edits of model.py, if there are any, can run."""
    for budget in miniatures.BUDGETS:
        chosen = [_fit_for_llama(x) for x in miniatures.miniatures_of(shape, LONG, budget)]
        with contextlib.suppress(Exception):
            for miniature in chosen:
                net = miniatures.build(miniature._replace(length=miniatures.SHORT))
                net.eval()(miniatures.window_for(net)[:, :-1])
            return chosen
    raise UsageError(
        "model.py does not run in miniature, so it cannot be compared with transformers: "
        "undo the edit to convert, or take its sizes from the config"
    )


def _fit_for_llama(miniature: Miniature) -> Miniature:
    """transformers' Llama wants a width that its heads divide."""
    shape = miniature.shape
    width = math.ceil(shape.n_embd / shape.n_head) * shape.n_head
    return miniature._replace(shape=miniatures.resized(shape, n_embd=width))


def _is_same(miniature: Miniature, kind: str) -> bool:
    ours = miniatures.build(miniature).eval()
    theirs = _in_transformers(ours, kind)
    length = miniature.length
    # Their float32 rounds more at large values, and in the angles of late positions.
    tolerance = 2e-4 * miniature.gain**2 * math.ceil(length / LONG)
    # It may also send a token near a tie to another expert. That does not recur on other tokens.
    for shift in range(3):
        tokens = miniatures.window_for(ours).roll(shift)[:, :-1]
        errors = (theirs(tokens) - ours(tokens))[0].abs().amax(-1)  # (T,)
        if errors[length // 2 :].median() < tolerance and errors[-9:].median() < tolerance:
            return True
    return False


def _in_transformers(net: Transformer, kind: str) -> Callable[[Tensor], Tensor]:
    """Their model with our weights, as a function from tokens to logits."""
    transformers = cli.need("transformers")
    transformers.logging.disable_progress_bar()
    ours = {f"model.{shard.name}": shard.param.data for shard in parallel.shards_of(net)}
    tensors = {}
    for weight in _weights.list_weights(net.cfg, kind):
        values = ours[weight.ours].float()
        tensors[weight.theirs] = values.T.contiguous() if weight.transposed else values
    quiet = {"eos_token_id": None, "max_position_embeddings": 2**24}  # the defaults get warnings
    config = _families.complete(_families.as_family(net.cfg, kind) | quiet)
    family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    theirs = family.from_pretrained(None, config=config, state_dict=tensors, dtype="float32")
    return lambda tokens: theirs(tokens).logits
