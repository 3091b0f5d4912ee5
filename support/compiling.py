"""--compile: which parts of the model torch.compile gets."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from model import Block, Transformer
from support.config import Config
from support.errors import UsageError


def check_compiler(cfg: Config) -> None:
    """Inductor builds C++ for a CPU, and Triton builds C for a GPU. Their own errors are long, come
    late, and may not name what is missing."""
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


def compile_layers(net: Transformer, cfg: Config, packed: bool) -> None:
    """Compile each block that is one static graph as a whole; they use the same compilation. Our
    collectives, postponed gradients and the varying sizes of documents and of experts' batches
    would break the graph, and there only the element-wise functions are compiled."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64  # training or not, and the experts' sizes
    is_static = cfg.tp == cfg.cp == 1 and not (cfg.has_weight_passes() or cfg.bitwise or packed)
    # A norm, attention and a SwiGLU are known by their methods, as an edit may rename the classes.
    for module in list(net.modules()):
        is_norm = hasattr(module, "normalize")
        is_attention = hasattr(module, "rotate")
        is_dense_block = isinstance(module, Block) and hasattr(module.ffn, "activation")
        if is_norm or (is_static and (is_dense_block or is_attention)):
            module.compile()
        for name in "rotate", "activation", "dropout", "stats":
            if hasattr(type(module), name) and name not in vars(module):  # or it has a fast path
                setattr(module, name, torch.compile(getattr(module, name)))
