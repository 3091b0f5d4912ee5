"""The update: its learning rate, AdamW and Muon, and their state."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

import parallel
from checkpoint import Box, Manifest, dtype_of
from parallel import Shard, Share
from support.config import Config
from support.errors import RunError

# To replace AdamW, name any element-wise optimizer of torch.optim here, such as torch.optim.NAdam.
# It is given `lr` and `weight_decay`; use functools.partial for its other arguments.
TORCH_OPTIMIZER: Any = None

_SCALAR = "scalar:"  # in a checkpoint, marks state that is one number for a whole parameter


def name_of_torchs() -> str:
    """What a checkpoint calls TORCH_OPTIMIZER, so that no other takes over its state."""
    return getattr(TORCH_OPTIMIZER, "func", TORCH_OPTIMIZER).__name__


def learning_rate(cfg: Config, step: int) -> float:
    if step <= cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    if cfg.lr_schedule == "constant":
        return cfg.lr
    length = max(1, cfg.steps - cfg.warmup_steps)
    done = (step - cfg.warmup_steps) / length
    if cfg.lr_schedule == "cosine":
        height = (1 + math.cos(math.pi * done)) / 2
    else:  # wsd: stable, and then a linear decay over the last part
        last_part = cfg.decay_steps / length if cfg.decay_steps else 0.4
        height = min(1.0, (1 - done) / last_part)
    return cfg.lr * height + cfg.min_lr * (1 - height)


def _orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each of some matrices towards 1, by Newton-Schulz."""
    if x.shape[1] > x.shape[2]:  # the smaller Gram matrix is cheaper
        return _orthogonalise(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Optimizer:
    """AdamW, or Muon for the blocks' matrices and AdamW for the rest, on this rank's shares.

    A share is a flat piece of a parameter, cut anywhere, so an update has to be element-wise.
    Whatever tensor you put in `state[shard]` is saved and restored in any layout, if it has the
    share's length or is a scalar."""

    def __init__(self, cfg: Config, data_parallel: parallel.DataParallel) -> None:
        self.cfg = cfg
        self.buckets = data_parallel.buckets
        self.updates = 0  # the steps that were not skipped
        self.shares = [share for share in data_parallel.shares if len(share.weights)]
        self.state: dict[Shard, dict[str, Tensor]] = {}
        for shard, _, weights, _ in self.shares:
            self.state[shard] = {name: torch.zeros_like(weights) for name in self._moments(shard)}

    def _moments(self, shard: Shard) -> list[str]:
        if not shard.param.requires_grad:
            return []
        if self._by_muon(shard):
            return ["momentum"]
        return [] if TORCH_OPTIMIZER else ["exp_avg", "exp_avg_sq"]  # torch's makes its own

    def _by_muon(self, shard: Shard) -> bool:
        return self.cfg.optimizer == "muon" and shard.role in ("input", "output")

    def step(self, lr: float) -> None:
        threads = torch.get_num_threads()
        if self.cfg.bitwise:  # threads cut a share at places that depend on its length
            torch.set_num_threads(1)
        for (decay, n_updates), shares in self._group_shares().items():
            if TORCH_OPTIMIZER:
                self._torch_optimizer(shares, lr, decay)
            else:
                self._adamw(shares, lr, decay, n_updates)
        for bucket in self.buckets:
            if not bucket.frozen and any(self._by_muon(share.shard) for share in bucket.shares):
                self._muon(bucket, lr)
        self.updates += 1
        torch.set_num_threads(threads)

    def _group_shares(self) -> dict[tuple[float, int], list[Share]]:
        """Those that get an element-wise update now, by their weight decay and their number of
        updates so far. As in torch, a step does not count for a weight that is frozen."""
        groups = defaultdict(list)
        for share in self.shares:
            shard = share.shard
            state = self.state[shard]
            if not shard.param.requires_grad:
                if "exp_avg_sq" in state and not TORCH_OPTIMIZER:
                    state["missed"] = state.get("missed", torch.tensor(0)) + 1
            elif shard.bucket.frozen:
                raise RunError(
                    f"{shard.name} began frozen, so it has no gradient: unfreeze it in model.py "
                    "and resume, or freeze it after the start"
                )
            elif not self._by_muon(shard):
                decay = self.cfg.weight_decay if len(shard.shape) > 1 else 0.0
                groups[decay, self.updates - int(state.get("missed", 0))].append(share)
        return groups

    def _adamw(self, shares: list[Share], lr: float, decay: float, n_updates: int) -> None:
        """torch's function, because building a torch.optim.AdamW imports for over a second."""
        states = [self.state[share.shard] for share in shares]
        counts = shares[0].weights.new_full([len(shares)], n_updates).float()
        adamw(
            params=[share.weights for share in shares],
            grads=[share.grad for share in shares],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(counts),
            lr=lr,
            beta1=self.cfg.beta1,
            beta2=self.cfg.beta2,
            weight_decay=decay,
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def _torch_optimizer(self, shares: list[Share], lr: float, decay: float) -> None:
        """It is a new object in each step, since all of its state is ours."""
        params = [share.weights.detach() for share in shares]
        optimizer = TORCH_OPTIMIZER(params, lr=lr, weight_decay=decay)
        for param, share in zip(params, shares, strict=True):
            param.grad = share.grad
            optimizer.state[param] = self.state[share.shard]
        optimizer.step()

    def _muon(self, bucket: parallel.Bucket, lr: float) -> None:
        """Muon (Jordan et al. 2024) orthogonalises each matrix's momentum. Doing that to a piece
        of a matrix would be another optimizer in every layout, so the pieces are put together."""
        cfg = self.cfg
        mine = [x for x in bucket.shares if len(x.weights) and "momentum" in self._moments(x.shard)]
        for share in mine:
            momentum = self.state[share.shard]["momentum"]
            momentum.lerp_(share.grad, 1 - cfg.beta1)
            share.grad.lerp_(momentum, cfg.beta1)  # Nesterov's direction, in the gradient's place
        pieces = bucket.views(parallel.all_gather(bucket.my_grads, bucket.sharers, dim=0))

        # Neighbours of one shape are a batch, but under --bitwise none may depend on the others.
        def batch_of(share: Share) -> object:
            return share.shard if cfg.bitwise else share.shard.shape

        for _, group in itertools.groupby(mine, batch_of):
            shares = list(group)
            whole = [parallel.all_gather(pieces[s.shard], s.shard.split, dim=0) for s in shares]
            updates = _orthogonalise(torch.stack(whole).to(getattr(torch, cfg.dtype)))
            rate = 0.2 * lr * math.sqrt(max(updates.shape[1:]))  # as large as AdamW's (Liu 2025)
            for share, update in zip(shares, updates.flatten(1), strict=True):
                my_update = update[share.start : share.start + len(share.weights)]
                share.weights.mul_(1 - lr * cfg.weight_decay).add_(my_update, alpha=-rate)

    # --- Saving and loading ----------------------------------------------------------------------

    def boxes(self, share: Share, once: bool) -> list[Box]:
        """The state of one share. With `once`, only a parameter's first share gives its scalars."""
        shard = share.shard
        boxes = []
        for kind, x in self.state[shard].items():
            if not isinstance(x, Tensor) or x.shape not in ((), share.weights.shape):
                raise RunError(
                    f"the optimizer's {kind} of {shard.name} cannot be saved: make it a tensor "
                    "with the shape of share.weights, or a scalar tensor"
                )
            if x.ndim:
                boxes.append(Box(f"{kind}.{shard.name}", shard.shape, share.start, x))
            elif share.start == 0 or not once:
                boxes.append(Box(f"{_SCALAR}{kind}.{shard.name}", (), 0, x.view(1)))
        return boxes

    def make_room_for(self, manifest: Manifest) -> list[str]:
        """Before a resume, take the step count, and create the state that an edit makes only in its
        first step. Returns the names of state that starts afresh, as its weight was frozen."""
        self.updates = manifest["updates"]
        kinds_of = defaultdict(list)  # of the stored state, by the weight's name
        for tensor in manifest["tensors"]:
            kind, _, name = tensor.partition(".")
            if kind not in ("model", "buffer"):
                kinds_of[name].append(kind)

        fresh = []
        for share in self.shares:
            name = share.shard.name
            state = self.state[share.shard]
            if name not in kinds_of and manifest["format"] >= 3:  # before that, all had state
                if "exp_avg" in state:
                    state["missed"] = torch.tensor(self.updates)
                fresh += [box.name for box in self.boxes(share, once=False)]
            for kind in kinds_of.get(name, []):  # a weight that is frozen now keeps its state
                if kind.startswith(_SCALAR):  # on the CPU, where torch.optim keeps its own
                    dtype = dtype_of(f"{kind}.{name}", manifest)
                    state[kind.removeprefix(_SCALAR)] = torch.zeros((), dtype=dtype)
                elif kind not in state:
                    state[kind] = torch.zeros_like(share.weights)
        return fresh
