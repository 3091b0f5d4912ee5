"""Ask transformers itself whether a converted model would be the same model."""

import torch

import parallel
from model import ModelConfig
from support.errors import UsageError
from support.probe import MINIATURES, miniature
from tools._common import cli
from tools.hf import _families, _weights


def check_same_computation(shape: ModelConfig, kind: str) -> None:
    """On the probe's miniatures, which have all of the model's features."""
    transformers = cli.need("transformers")
    transformers.logging.disable_progress_bar()
    for n_layer, length, gain in MINIATURES:
        ours, tokens = miniature(shape, n_layer, length, gain)
        params = {f"model.{shard.name}": shard.param.data for shard in parallel.shards_of(ours)}
        tensors = {}
        for name, their_name, _, transposed in _weights.list_weights(ours.cfg, kind):
            tensors[their_name] = (params[name].T if transposed else params[name]).contiguous()
        config = _families.complete(_families.as_family(ours.cfg, kind) | {"eos_token_id": None})
        family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        theirs = family.from_pretrained(None, config=config, state_dict=tensors, dtype="float32")
        with torch.no_grad():
            errors = (theirs(tokens[:, 1:]).logits - ours.eval()(tokens[:, 1:])).abs().amax(-1)
        errors /= gain**2  # large values round more
        # In their float32, a token near a tie may go to another expert.
        if not errors[0, length // 2 :].median() < 2e-4 or not errors[0, -9:].median() < 2e-4:
            problem = f"model.py does not compute what transformers' {kind} does"
            raise UsageError(f"{problem}: undo the edit to convert, or use tools.sample")
