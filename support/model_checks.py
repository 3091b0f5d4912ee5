"""Edits of model.py that start-up refuses, because they would give a wrong run in silence."""

from model import ModelConfig
from support import probe


def check_model(shape: ModelConfig, seq_len: int, dropout: float, packed: bool) -> None:
    probe.probe(shape, seq_len, dropout, packed)
