"""The digest of a --bitwise run: 64 bits that tell whether two runs have the same tensors."""

import zlib

import numpy as np
import torch

from checkpoint import Box, Ranks
from model import hash32

_PIECE = 1 << 20  # elements that are hashed at once


def _hash_of(box: Box) -> int:
    key = zlib.crc32(box.name.encode())
    total = 0
    for number, piece in enumerate(box.data.split(_PIECE)):
        places = box.start + number * _PIECE + np.arange(len(piece))
        # Read each element's bytes as an integer of the same width, without converting its value.
        bits = piece.cpu().view(torch.uint8).numpy().view(f"i{piece.itemsize}").astype(np.int64)
        total += int(hash32(key, places, bits).sum())
    return total


def digest(boxes: list[Box], ranks: Ranks) -> str:
    """The sum of a hash of each element's name, place and bits. It is a sum of integers, so it does
    not matter which rank has which element. All ranks call this together."""
    total = ranks.together(lambda: sum(map(_hash_of, boxes)), sum)
    return f"{total * 0xD6E8FEB86659FD93 % 2**64:016x}"  # the odd factor spreads it over all digits
