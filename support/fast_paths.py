"""Which of the layers' methods a run replaces by a faster equivalent.

People edit those methods. So at start-up each equivalent is compared with the method that it would
replace, in every module that has it, and on the run's own device. Where it differs or fails on any
rank, all ranks keep the method.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import model
import parallel
from checkpoint import Ranks
from support import cpu_norm, joined_matmuls, packed_attention
from support.comparing import agree, random
from support.config import Config
from support.head_blocks import HeadInBlocks
from support.packed_attention import Documents

Module = Any  # it is known by its attributes, as an edit may rename its class


class Path(NamedTuple):
    """A method that has a faster equivalent, with how to build that and how to check it."""

    name: str  # of the class and the method, such as "Head.stats"
    known_by: str  # a module is of that class if it has the method and an attribute of this name
    build: Callable[[Module, Any], Callable]  # the equivalent, from a module and its joined weights
    agrees: Callable[..., bool]  # takes a module, its method, the equivalent and the model
    weights: Callable[[Module], list[Tensor]] = lambda _: []  # those that are to be joined

    @property
    def method(self) -> str:
        return self.name.split(".")[1]


def is_gpu(cfg: Config) -> bool:
    """Whether the run is on a GPU. Most paths save only kernel launches, which cost a CPU
    nothing."""
    return cfg.device == "cuda"


def _suitable(cfg: Config, packed: bool) -> list[Path]:
    paths = []
    if cfg.vocab_size > 512:  # or the logits are no larger than other activations
        paths.append(_HEAD)
    # The compiler fuses a norm by itself, and in a narrow model the passes are not what costs.
    if cfg.device == "cpu" and cfg.n_embd >= 128 and not (cfg.compile or cfg.bitwise):
        paths.append(_NORM)
    if not is_gpu(cfg):
        return paths
    paths += [_QKV, _GATE_AND_UP]
    # The other kernels are for bfloat16 only, and nobody has shown that their bits repeat.
    if cfg.dtype != "bfloat16" or cfg.bitwise:
        return paths
    if packed and cfg.cp == 1:
        paths.append(_DOCUMENTS)
    if cfg.n_expert and cfg.ep * cfg.etp == 1:
        paths.append(_ALL_EXPERTS)
    elif cfg.n_expert:
        paths.append(_MY_EXPERTS)
    return paths


class FastPaths:
    """Gives a model whose weights are in buckets the paths that suit it. `observe` is for its
    pipeline, and `refused` names those that it could not take."""

    def __init__(self, net: model.Transformer, cfg: Config, packed: bool, ranks: Ranks) -> None:
        # Each replaced method: its module, its name, the plain method and the joined weights. If
        # one of those weights is frozen or gets a hook later, `observe` puts the plain one back.
        self._replaced: list[tuple[Module, str, Callable, Sequence[Tensor]]] = []
        self.refused: list[str] = []
        self.packs_documents = False
        for path in _suitable(cfg, packed):
            modules = [
                x for x in net.modules() if hasattr(x, path.known_by) and hasattr(x, path.method)
            ]
            # Build and check an equivalent for each module. If any fails on any rank, none is used.
            equivalents = None
            with contextlib.suppress(Exception):  # an edit may need more than the check gives it
                equivalents = [_checked(path, module, net) for module in modules]
            is_refused = equivalents is None or None in equivalents
            if any(ranks.vote(is_refused)):
                self.refused.append(path.name)
                continue
            for module, fast in zip(modules, equivalents or [], strict=True):
                plain = getattr(module, path.method)
                self._replaced.append((module, path.method, plain, path.weights(module)))
                setattr(module, path.method, fast)
            self.packs_documents |= path.method == "attend"

        # cuDNN plans anew for each shape, so it is not for documents of all lengths.
        has_cudnn = net.setup.mesh.device.type == "cuda" and cfg.dtype == "bfloat16"
        if has_cudnn and not (packed or cfg.bitwise):
            is_refused = any(ranks.vote(not _cudnn_agrees(net)))
            torch.backends.cuda.enable_cudnn_sdp(not is_refused)
            if is_refused:
                self.refused.append("cuDNN's attention")

    @contextlib.contextmanager
    def observe(self, what: object, batch: Any) -> Iterator[None]:
        """Go back to a plain method whose weights can no longer be joined, and give a batch its
        documents in the form that the packed attention needs."""
        if what is parallel.Phase.DATA:  # a weight may have been frozen since the last step
            for module, method, plain, weights in self._replaced:
                if not _learn_as_one(weights):
                    setattr(module, method, plain)
        if self.packs_documents and batch and not isinstance(batch.document_starts, Documents):
            batch.document_starts = Documents(batch)
        yield


def _learn_as_one(weights: Sequence[Any]) -> bool:
    """Whether the weights can stay joined. They get their gradients together, and past any hook of
    their own. So each has to be frozen exactly if its bucket is, and to have no hook."""
    return all(x.requires_grad != x.shard.bucket.frozen and not x._backward_hooks for x in weights)


def _checked(path: Path, module: Module, net: model.Transformer) -> Callable | None:
    """The fast version of the module's method, or None if the two do not compute the same."""
    weights = path.weights(module)
    fast = path.build(module, joined_matmuls.join(weights) if weights else None)
    plain = getattr(module, path.method)
    if len(inspect.signature(plain).parameters) != len(inspect.signature(fast).parameters):
        return None

    # The comparison gives the module random weights, which `fast`, a view of the real ones,
    # would not see. So the version that is compared is built anew at each call.
    def on_random_weights(*args: object) -> object:
        weights = path.weights(module)
        return path.build(module, torch.cat(weights) if weights else None)(*args)

    if net.setup.mesh.device.type == "meta":  # the planner's, which has no values to compare
        return fast
    return fast if path.agrees(module, plain, on_random_weights, net) else None


# --- What each path is compared on ---------------------------------------------------------------


def _dtypes(net: model.Transformer) -> set[torch.dtype]:
    return {net.setup.master, net.setup.dtype}


def _batch(net: model.Transformer, n_positions: int | None = None) -> model.Batch:
    """A batch of two sequences. Its `carry` and `entries` are None, so a method that uses `carry`
    or reports a number fails on it, and is not replaced."""
    device = net.setup.mesh.device
    tokens = model.hash32(torch.arange(2 * (net.seq_len + 1), device=device)) % net.cfg.vocab_size
    windows = tokens.view(2, -1)
    batch: Any = net.batch(windows, windows[:, 1:] >= 0)
    batch.tokens = batch.tokens[:, :n_positions]
    batch.targets = batch.targets[:, :n_positions]
    batch.noise = model.hash32(batch.tokens) if net.setup.dropout else None
    batch.carry = None
    batch.entries = None
    return batch


def _activations(net: model.Transformer, *shape: int) -> Tensor:
    return random([*shape, net.cfg.n_embd], net.setup.mesh.device)


def _stats_agree(head: Module, plain: Callable, fast: Callable, net: model.Transformer) -> bool:
    batch = _batch(net, n_positions=4)
    args = _activations(net, *batch.tokens.shape), batch
    # The statistics of many logits would hide an edit of a few.
    if not agree(head, head.logits, lambda x, _: x @ head.table.T, args, net.setup.master):
        return False
    return all(agree(head, plain, fast, args, dtype) for dtype in _dtypes(net))


def _products_agree(
    module: Module, plain: Callable, fast: Callable, net: model.Transformer
) -> bool:
    args = [_activations(net, 2, 64)]
    return all(agree(module, plain, fast, args, dtype) for dtype in _dtypes(net))


def _norms_agree(norm: Module, plain: Callable, fast: Callable, net: model.Transformer) -> bool:
    x = random([2, 64, len(norm.gain)], net.setup.mesh.device)
    x[0, 0] *= 1e-3  # where eps counts
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, norm, "dtype", norm.dtype)
        norm.dtype = net.setup.master  # of the result, whose rounding would hide an edit
        return agree(norm, plain, fast, [x], net.setup.master)


def _heads(net: model.Transformer, n_sequences: int) -> list[Tensor]:
    """q, k and v, of the full length, which any sliding window is shorter than."""
    cfg, mesh = net.cfg, net.setup.mesh
    heads = []
    for seed, n_heads in enumerate([cfg.n_head, cfg.n_kv_head, cfg.n_kv_head]):
        shape = n_sequences, net.seq_len, n_heads // mesh.tp.size, cfg.head_dim
        heads.append(random(shape, mesh.device, seed).transpose(1, 2))
    return heads


def _attends_agree(module: Module, plain: Callable, fast: Callable, net: model.Transformer) -> bool:
    batch = _batch(net)
    batch.document_starts = [[], sorted({1, net.seq_len // 3, net.seq_len - 1})]
    batch.document_starts = Documents(batch)
    args = *_heads(net, n_sequences=2), batch
    is_unedited = agree(module, plain, packed_attention.reference, args, torch.float32)
    return is_unedited and agree(module, plain, fast, args, torch.bfloat16)


def _cudnn_agrees(net: model.Transformer) -> bool:
    def attend(may_use_cudnn: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        torch.backends.cuda.enable_cudnn_sdp(may_use_cudnn)  # torch prefers it where it is faster
        return model.causal_attention(q, k, v)

    plain = partial(attend, False)
    fast = partial(attend, True)
    with contextlib.suppress(Exception):
        return agree(nn.Module(), plain, fast, _heads(net, n_sequences=1), torch.bfloat16)
    return False


def _experts_agree(
    moe: Module, plain: Callable, fast: Callable, net: model.Transformer, examples: list[tuple]
) -> bool:
    device = net.setup.mesh.device
    # Compute capability 9 is Hopper (such as the H100), and 10 is Blackwell (such as the B200).
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return False  # there grouped_mm is a loop, which waits for the GPU each time
    return all(agree(moe, plain, fast, args, dtype) for args in examples for dtype in _dtypes(net))


def _visits_agree(moe: Module, plain: Callable, fast: Callable, net: model.Transformer) -> bool:
    """Compare `visit` with tokens for every expert, and with all of them for one."""
    device = net.setup.mesh.device
    x = _activations(net, 3 * len(moe.experts) + 64)
    gates = random([len(x), net.cfg.moe_top_k], device)
    spread = torch.arange(gates.numel(), device=device).view(gates.shape) % len(moe.experts)
    return _experts_agree(moe, plain, fast, net, [(x, spread, gates), (x, 0 * spread, gates)])


def _runs_agree(moe: Module, plain: Callable, fast: Callable, net: model.Transformer) -> bool:
    """Compare `run` on tokens from two senders: spread over the experts, and all for one."""
    n = len(moe.experts)
    x = _activations(net, 10 * n)
    # counts[sender][expert] is a number of tokens. Each example adds up to the 10 * n rows of x.
    spread = [[3] * n, [7] * n]
    crowded = [[10 * n] + [0] * (n - 1), [0] * n]
    examples = [(moe.experts, x, counts) for counts in (spread, crowded)]
    return _experts_agree(moe, plain, fast, net, examples)


# --- The paths -----------------------------------------------------------------------------------


def _one_matmul(name: str, known_by: str, matrices: list[str]) -> Path:
    """The path for a method that multiplies one input by each of the `matrices` named."""

    def weights(module: Module) -> list[Tensor]:
        return [getattr(module, matrix) for matrix in matrices]

    def build(module: Module, joined: Tensor) -> Callable:
        return partial(joined_matmuls.project, list(map(len, weights(module))), joined)

    return Path(name, known_by, build, _products_agree, weights)


def _weights_of_experts(moe: Module) -> list[Tensor]:
    return [weight for expert in moe.experts for weight in (expert.gate, expert.up, expert.down)]


_HEAD = Path("Head.stats", "logits", lambda head, _: HeadInBlocks(head), _stats_agree)
_NORM = Path(
    "Norm.forward", "normalize", lambda norm, _: partial(cpu_norm.forward, norm), _norms_agree
)
_QKV = _one_matmul("Attention.project", "attend", ["query", "key", "value"])
_GATE_AND_UP = _one_matmul("FeedForward.project", "tp", ["gate", "up"])
_DOCUMENTS = Path("Attention.attend", "project", lambda *_: packed_attention.attend, _attends_agree)
_ALL_EXPERTS = Path(
    name="MixtureOfExperts.visit",
    known_by="experts",
    build=lambda moe, joined: partial(joined_matmuls.visit, moe, joined),
    agrees=_visits_agree,
    weights=_weights_of_experts,
)
_MY_EXPERTS = Path(
    name="MixtureOfExperts.run",
    known_by="experts",
    build=lambda _, joined: partial(joined_matmuls.run_experts, joined),
    agrees=_runs_agree,
    weights=_weights_of_experts,
)
