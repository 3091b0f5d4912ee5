"""The numbers of a step's line in the logs, from the totals of what the layers reported."""

from torch import Tensor

from model import ModelConfig
from support.data import Data


def of_step(totals: dict[str, Tensor], shape: ModelConfig) -> dict[str, float]:
    """The scalars, with the loss first, and the busiest expert's load against an even share."""
    # "loss" is listed twice, and a dict keeps a key at its first place.
    metrics = {name: float(totals[name]) for name in ("loss", *totals) if totals[name].ndim == 0}
    counts = []
    for layer in shape.expert_layers:
        if f"load.{layer}" in totals:  # unless an edit routes in its own way
            counts += totals[f"load.{layer}"].tolist()
    if counts:
        metrics["expert_load"] = max(counts) * len(counts) / sum(counts)
    return metrics


def of_evaluation(losses: dict[str, float], data: Data) -> dict[str, float]:
    """The sources' losses by name, and their mean, which is weighted by the sources' shares."""
    shares = {each.name: each.share for each in data.corpora if each.name in losses and each.share}
    total = sum(shares.values())
    mean = sum(float(share / total) * losses[name] for name, share in shares.items())
    return {"val_loss": mean} | {f"val_loss/{name}": loss for name, loss in losses.items() if name}
