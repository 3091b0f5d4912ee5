import numpy as np
import torch

from checkpoint import CheckpointError, dtype_of


def load(path, manifest, boxes):
    for name, shape, first, data in boxes:
        if manifest["tensors"].get(name, {}).get("shape") != list(shape):
            raise CheckpointError(f"no {name}")
        missing, dtype = len(data), dtype_of(name, manifest)
        for file, offset, start, stop in manifest["tensors"][name]["boxes"]:
            stored = torch.from_numpy(np.memmap(path / file, mode="c")).view(dtype)[offset:]
            target = data[max(start - first, 0) : max(stop - first, 0)]
            target.copy_(stored[max(first - start, 0) :][: len(target)])
            missing -= len(target)
        if missing:
            raise CheckpointError(f"only a part of {name}")
