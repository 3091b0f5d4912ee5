"""The learning rate, AdamW and Muon."""

import math
from itertools import groupby
from typing import Any

import torch
from torch.optim.adamw import adamw

import parallel
from checkpoint import Box, dtype_of
from support.config import Config
from support.errors import RunError

# To replace AdamW, name any element-wise optimizer of torch.optim here, such as torch.optim.NAdam.
# It is given `lr` and `weight_decay`; use functools.partial for its other arguments.
TORCH_OPTIMIZER: Any = None

_SCALAR = "scalar:"  # in a checkpoint, marks state that is one number for a whole parameter


def learning_rate(cfg: Config, step: int) -> float:
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    done = (step - cfg.warmup_steps) / (length := max(1, cfg.steps - cfg.warmup_steps))
    decay = cfg.decay_steps / length if cfg.decay_steps else 0.4
    cosine, wsd = (1 + math.cos(math.pi * done)) / 2, min(1.0, (1 - done) / decay)
    height = {"cosine": cosine, "wsd": wsd, "constant": 1.0}[cfg.lr_schedule]
    return cfg.lr * height + cfg.min_lr * (1 - height)


def _orthogonalise(x: torch.Tensor) -> torch.Tensor:
    """Push the singular values of each (rows <= columns) matrix towards 1, by Newton-Schulz."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    """AdamW, or Muon for the blocks' matrices and AdamW for the rest, on this rank's shares.

    A share is a flat piece of a parameter, cut anywhere, so an update has to be element-wise.
    Whatever tensor you put in `state[shard]` is saved and restored in any layout, if it has the
    share's length or is a scalar."""

    def __init__(self, cfg: Config, data_parallel: parallel.DataParallel) -> None:
        self.cfg, self.buckets = cfg, data_parallel.buckets
        self.updates = 0  # the steps that were not skipped
        self.shares = [share for share in data_parallel.shares if len(share.weights)]
        self.state: dict[parallel.Shard, dict[str, torch.Tensor]] = {}
        for shard, _, weights, _ in self.shares:
            names = [] if TORCH_OPTIMIZER else ["exp_avg", "exp_avg_sq"]  # torch's makes its own
            names = ["momentum"] if self._by_muon(shard) else names
            names = names if shard.param.requires_grad else []
            self.state[shard] = {name: torch.zeros_like(weights) for name in names}

    def _by_muon(self, shard: parallel.Shard) -> bool:
        return self.cfg.optimizer == "muon" and shard.role in ("input", "output")

    def step(self, lr: float) -> None:
        # Threads cut a share at places that depend on its length, and round differently there.
        threads, alike = torch.get_num_threads(), dict[tuple, list[parallel.Share]]()
        torch.set_num_threads(1 if self.cfg.bitwise else threads)
        for share in self.shares:
            shard, state = share.shard, self.state[share.shard]
            if shard.param.requires_grad and shard.bucket.frozen:
                remedy = "unfreeze it in model.py and resume, or freeze it after the start"
                raise RunError(f"{shard.name} began frozen, so it has no gradient: {remedy}")
            if shard.param.requires_grad and not self._by_muon(shard):
                decay = self.cfg.weight_decay if len(shard.shape) > 1 else 0.0
                alike.setdefault((decay, int(state.get("missed", 0))), []).append(share)
            elif "exp_avg_sq" in state and not TORCH_OPTIMIZER:  # its steps count, as in torch
                state["missed"] = state.get("missed", torch.tensor(0)) + 1
        for (decay, missed), shares in alike.items():
            self._element_wise(shares, lr, decay, self.updates - missed)
        for bucket in self.buckets:
            if not bucket.frozen and any(self._by_muon(share.shard) for share in bucket.shares):
                self._muon(bucket, lr)
        self.updates += 1
        torch.set_num_threads(threads)

    def _element_wise(self, shares: list[parallel.Share], lr: float, decay: float, n: int) -> None:
        """Of shares that have had n updates so far."""
        weights, grads = [share.weights for share in shares], [share.grad for share in shares]
        states = [self.state[share.shard] for share in shares]
        if TORCH_OPTIMIZER:  # a new object in each step, since all of its state is ours
            params = [values.detach() for values in weights]
            theirs = TORCH_OPTIMIZER(params, lr=lr, weight_decay=decay)
            for param, grad, state in zip(params, grads, states, strict=True):
                param.grad, theirs.state[param] = grad, state
            return theirs.step()
        moments = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
        counts = list(weights[0].new_full([len(shares)], n).float())
        how: Any = dict(lr=lr, beta1=self.cfg.beta1, beta2=self.cfg.beta2, weight_decay=decay)
        how |= dict(eps=1e-8, fused=True, amsgrad=False, maximize=False)
        # The function, because building torch.optim.AdamW imports for over a second.
        adamw(weights, grads, next(moments), next(moments), [], counts, **how)

    def _muon(self, bucket: parallel.Bucket, lr: float) -> None:
        """Muon (Jordan et al. 2024) orthogonalises each matrix's momentum. Doing that to a piece
        of a matrix would be another optimizer in every layout, so the pieces are put together."""
        mine = [x for x in bucket.shares if self._by_muon(x.shard) and x.shard.param.requires_grad]
        for share in (mine := [share for share in mine if len(share.weights)]):
            momentum = self.state[share.shard]["momentum"].lerp_(share.grad, 1 - self.cfg.beta1)
            share.grad.lerp_(momentum, self.cfg.beta1)  # Nesterov's direction, in its place
        pieces = bucket.views(parallel.all_gather(bucket.my_grads, bucket.sharers, dim=0))
        # Neighbours of one shape are a batch, but under --bitwise none may depend on the others.
        for _, some in groupby(mine, lambda x: x.shard if self.cfg.bitwise else x.shard.shape):
            whole = {s: parallel.all_gather(pieces[s.shard], s.shard.split, dim=0) for s in some}
            x = torch.stack([*whole.values()]).to(getattr(torch, self.cfg.dtype))
            x = _orthogonalise(x) if x.shape[1] <= x.shape[2] else _orthogonalise(x.mT).mT
            rate = 0.2 * lr * math.sqrt(max(x.shape[1:]))  # to match AdamW's updates (Liu 2025)
            for (_, start, w, _), update in zip(whole, x.flatten(1), strict=True):
                w.mul_(1 - lr * self.cfg.weight_decay).add_(update[start:][: len(w)], alpha=-rate)

    # --- Saving and loading ----------------------------------------------------------------------

    def boxes(self, share: parallel.Share, once: bool) -> list[Box]:
        """The state of one share. With `once`, only a parameter's first share gives its scalars."""
        shard, boxes = share.shard, []
        for kind, x in self.state[shard].items():
            if not isinstance(x, torch.Tensor) or x.shape not in ((), share.weights.shape):
                remedy = "make it a tensor with the shape of share.weights, or a scalar tensor"
                raise RunError(f"the optimizer's {kind} of {shard.name} cannot be saved: {remedy}")
            if x.ndim:
                boxes.append(Box(f"{kind}.{shard.name}", shard.shape, share.start, x))
            elif share.start == 0 or not once:
                boxes.append(Box(f"{_SCALAR}{kind}.{shard.name}", (), 0, x.view(1)))
        return boxes

    def make_room_for(self, manifest: dict[str, Any]) -> list[str]:
        """Before a resume, take the step count, and create the state that an edit makes only in its
        first step. Returns the names of state that starts afresh, as its weight was frozen."""
        self.updates, stored, fresh = manifest["updates"], dict[str, list[str]](), []
        for kind, name in (name.split(".", 1) for name in manifest["tensors"]):
            if kind not in ("model", "buffer"):
                stored.setdefault(name, []).append(kind)
        for share in self.shares:
            (shard, _, weights, _), state = share, self.state[share.shard]
            if shard.name not in stored and manifest["format"] >= 3:
                state |= {"missed": torch.tensor(self.updates)} if "exp_avg" in state else {}
                fresh += [box.name for box in self.boxes(share, once=False)]
            for kind in stored.get(shard.name, []):  # a weight that is frozen now keeps its state
                dtype = dtype_of(f"{kind}.{shard.name}", manifest)
                if kind.startswith(_SCALAR):  # on the CPU, where torch.optim keeps its own
                    state[kind.removeprefix(_SCALAR)] = torch.zeros((), dtype=dtype)
                elif kind not in state:
                    state[kind] = torch.zeros_like(weights)
        return fresh
