"""--compile: which parts of the model torch.compile gets."""

import functools
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

import parallel
from model import Block, Transformer
from support import fast_paths
from support.config import Config
from support.errors import UsageError
from support.head_blocks import HeadInBlocks
from support.packed_attention import Documents


def check_compiler(cfg: Config) -> None:
    """Refuse --compile if the compiler or Python.h is missing. Inductor builds C++ for a CPU, and
    Triton builds C for a GPU. Their own errors are long, come late, and may not name what is
    missing."""
    if cfg.device == "cuda":
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        names = [os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")]
    if not any(map(shutil.which, names)):
        raise UsageError(
            f"--compile finds no compiler {names[0]}: install one, or use --no-compile"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UsageError("--compile finds no Python.h: install python3-dev, or use --no-compile")


def compile_layers(net: Transformer, cfg: Config, shapes_vary: bool) -> None:
    """Compile each block as a whole, or in the pieces between its collectives and its postponed
    matmuls. Where the `shapes_vary` inside attention, as with documents on the plain path, only the
    element-wise functions are compiled. The same holds inside experts on the plain path."""
    import torch._dynamo  # takes a second, so only on demand

    # Raise the limits on recompiling. A function is compiled again for training and evaluation, for
    # dummies, and for each layer that reports under its own name.
    torch._dynamo.config.recompile_limit = 64 + 4 * cfg.n_layer
    torch._dynamo.config.accumulated_recompile_limit = 256 + 4 * cfg.n_layer
    torch._functorch.config.backward_pass_autocast = "off"  # or the router's would be in bfloat16
    warnings.filterwarnings("ignore", "TensorFloat32")  # float32 is meant to be float32
    _end_graphs_at_side_effects()

    # On a CPU larger graphs would gain little, and would change the bits of existing runs.
    in_blocks = not shapes_vary and (fast_paths.is_gpu(cfg) or not cfg.bitwise)
    # A norm, attention and a SwiGLU are known by their methods, as an edit may rename the classes.
    for module in list(net.modules()):
        is_norm = hasattr(module, "normalize")
        is_attention = hasattr(module, "rotate")
        is_static_block = isinstance(module, Block) and _has_static_shapes(module.ffn)
        if is_norm or (in_blocks and (is_static_block or is_attention)):
            module.compile()
        # The element-wise methods are also compiled on their own, for where no block is.
        for name in "rotate", "activation", "dropout", "stats":
            method = getattr(module, name, None)
            if isinstance(method, HeadInBlocks):
                method.compile()
            elif hasattr(type(module), name):
                setattr(module, name, torch.compile(getattr(module, name)))


def _has_static_shapes(ffn: nn.Module) -> bool:
    """Whether its tensors have the same shapes for any tokens. A dense feed-forward's do, and so do
    those of experts whose `visit` fast_paths.py has replaced."""
    return hasattr(ffn, "activation") or "visit" in vars(ffn)


@functools.cache  # once in a process
def _end_graphs_at_side_effects() -> None:
    """Make a compiled graph end at each call of the functions named below, and the next graph begin
    after the call. The book cannot mark them itself, as `torch.compiler.disable` would import the
    compiler in every run."""
    for name in "_Collective", "_SplitBackward":
        function = getattr(parallel, name)
        apply = torch.compiler.disable(function.apply)
        # This stand-in replaces the class in parallel.py. Its `apply` runs outside any graph.
        # Our tools look for `forward` and `backward` in call stacks, so it keeps those too.
        outside = SimpleNamespace(apply=apply, forward=function.forward, backward=function.backward)
        setattr(parallel, name, outside)
    # An edit may read the lists in `batch.document_starts`. They differ in each micro-batch, and a
    # graph that read them would be compiled again each time.
    for name in "__len__", "__getitem__":
        setattr(Documents, name, torch.compiler.disable(getattr(Documents, name)))
