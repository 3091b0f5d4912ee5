"""compiling."""

from typing import Any

from model import Block, Transformer
from support.config import Config


def compile_layers(net: Transformer, cfg: Config, packed: bool) -> None:
    """Compile each block that is one static graph as a whole; they use the same compilation. Our
    collectives, postponed gradients and the varying sizes of documents and of experts' batches
    would break the graph, and there only the element-wise functions are compiled."""
    import torch._dynamo  # takes a second, so only on demand

    torch._dynamo.config.recompile_limit = 64  # training or not, and the experts' sizes
    is_static = cfg.tp == cfg.cp == 1 and not (cfg.has_weight_passes() or cfg.bitwise or packed)
    # A norm, attention and a SwiGLU are known by their methods, as an edit may rename the classes.
    for module in list[Any](net.modules()):
        is_dense = isinstance(module, Block) and hasattr(module.ffn, "activation")
        if hasattr(module, "normalize") or (is_static and (is_dense or hasattr(module, "rotate"))):
            module.compile()
        for name in "rotate", "activation", "dropout":
            if hasattr(type(module), name):
                setattr(module, name, torch.compile(getattr(module, name)))
        if f := getattr(module, "softmax_stats", None):  # the head's last block has its own size
            module.softmax_stats = torch.compile(lambda *xs, f=f: f(*xs), dynamic=False)
