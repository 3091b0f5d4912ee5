"""Edits of model.py that start-up refuses, because they would give a wrong run in silence."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn

import parallel
from model import Batch, ModelConfig, Transformer
from support import miniatures
from support.errors import UsageError

Inputs = dict[str, Tensor]  # of a layer: the activation, and the tensors of `batch.carry`


def check_model(
    shape: ModelConfig,
    seq_len: int,
    dropout: float,
    packed: bool,
    device: str = "cpu",
    dtype: str = "float32",
) -> None:
    """Refuse a model in which a layer's result depends on more than its inputs and its weights.
    Pipelines, --recompute and resumes all rely on that.

    The check runs on the miniature that has all the layers. If an edit keeps that from running, it
    runs on the real model, on the run's `device` and in its `dtype`. An error there is one that
    training would meet too, so it is left to the caller."""
    try:
        deep = miniatures.keeping("n_layer", shape, seq_len, miniatures.BUDGETS[0])
        return _check_layers(miniatures.build(deep, dropout), packed)
    except UsageError:
        raise
    except Exception:
        pass  # so that a traceback is only of the real model
    real = miniatures.Miniature(shape, seq_len)
    _check_layers(miniatures.build(real, dropout, device, dtype), packed)


def _check_layers(net: Transformer, packed: bool) -> None:
    """Do what a pipeline does under --recompute: take two micro-batches forward, and then run each
    layer again on the first one's inputs, for its backward pass."""
    window = miniatures.window_for(net)
    batch = miniatures.training_batch(net, window, packed)
    first_pass = _forward(net, batch)
    _forward(net, miniatures.training_batch(net, window.flip(1), packed))

    for name, layer in reversed(net.named_layers.items()):
        inputs, result = first_pass[name]
        generators = _state_of_generators(window.device)
        _, again = _run(layer, inputs, batch)
        if again.requires_grad:  # a backward pass may draw random numbers too
            torch.autograd.grad(again, list(_leaves_of(again)), allow_unused=True)
        if generators != _state_of_generators(window.device):
            raise UsageError(
                f"{name} draws from a random generator, which no resume or other layout would "
                "repeat: use --dropout, or make a mask from batch.noise as Block.dropout does"
            )
        if not again.allclose(result, rtol=1e-5, equal_nan=True):
            raise UsageError(
                f"{name} gives another result when it runs again on the same inputs: pass tensors "
                "for later layers in the dict batch.carry, and change no state in a forward pass"
            )


def _forward(net: Transformer, batch: Batch) -> dict[str, tuple[Inputs, Tensor]]:
    """Returns each layer's inputs and result. The autograd graph is cut between layers."""
    inputs: Inputs = {}
    earlier: set[Tensor] = set()  # the weights and the inputs of the layers so far
    record = {}
    for name, layer in net.named_layers.items():
        outputs, result = _run(layer, inputs, batch)
        weights = set(layer.parameters())
        if _leaves_of(result) & (earlier - weights):
            raise UsageError(
                f"{name} uses a tensor of an earlier layer, whose gradient a pipeline would lose: "
                "pass it in the dict batch.carry"
            )
        earlier.update(weights, inputs.values())
        record[name] = inputs, result.detach()
        inputs = parallel.detached(outputs)
    return record


def _run(layer: nn.Module, inputs: Inputs, batch: Batch) -> tuple[Inputs, Tensor]:
    """A layer's outputs, and its result: one number that depends on them all, and on its loss."""
    outputs, loss = parallel.run_layer(layer, inputs, batch)
    result = torch.as_tensor(loss)
    for y in outputs.values():
        result = result + y.float().square().mean()
    return outputs, result


def _leaves_of(result: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from `result` would give a gradient."""
    seen = set()
    waiting = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _state_of_generators(device: torch.device) -> list[object]:
    """The states of Python's, numpy's and torch's random generators, in a form that == compares."""
    states: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    states.append(torch.get_rng_state().tolist())
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).tolist())
    return states
