"""A model's shape in a checkpoint's manifest."""

import dataclasses
from typing import Any

from checkpoint import CheckpointError
from model import ModelConfig

# The fields that a release may have left out of a manifest, where they had their defaults.
_OPTIONAL = (
    "moe_norm_gates head_width head_dim qk_norm qkv_bias rope_factor rope_context rope_low_turns "
    "rope_high_turns"
)


def read_shape(manifest: dict[str, Any]) -> ModelConfig:
    """A field that the checkpoint lacks has its default."""
    known = {field.name for field in dataclasses.fields(ModelConfig)}
    if unknown := [name for name in manifest["model"] if name not in known]:
        raise CheckpointError(
            f"the checkpoint's model has {', '.join(unknown)}, which ModelConfig lacks: use the "
            "model.py that wrote it"
        )
    # JSON has made lists of any tuples.
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["model"].items()}
    return ModelConfig(**fields)


def is_new_field(name: str, manifest: dict[str, Any]) -> bool:
    """Whether the model.py that wrote the checkpoint did not have it."""
    return name not in (*manifest["model"], *_OPTIONAL.split())
