"""What tools.bench compares. In each row, the others are measured against the first contender."""

import torch

from tools.bench._contenders import Contender, NanoGPT, WholeRun, Worker

_Row = dict[str, Contender]
_SIZE = "--n-layer 6 --n-embd 384 --n-head 6 --seq-len 256 --device cpu"  # 10.8 M parameters
_ONE = f"{_SIZE} --global-batch-size 8"  # for one rank
_TWO = f"{_SIZE} --global-batch-size 16"
_LONG = f"{_SIZE} --seq-len 2048 --global-batch-size 1"
_STAGES = f"{_TWO} --pp 2 --micro-batch-size 4"
_VOCAB = "--vocab-size 50304 --tie-embeddings"
_NANOGPT = "config/train_shakespeare_char.py --device=cpu --dropout=0.0 --log_interval=1"

COMPARISONS: dict[str, _Row] = {
    "loss": {
        "nanoGPT": NanoGPT(  # the flags that its README gives for a CPU
            f"{_NANOGPT} --compile=False --eval_iters=20 --block_size=64 --batch_size=12 "
            "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000",
            is_whole=True,
        ),
        "nanoshard": WholeRun("--config configs/shakespeare_cpu.toml --device cpu --log-every 1"),
    },
    "head": {
        "matmuls": Worker(1, "head-bare", f"{_ONE} {_VOCAB}"),
        "head and loss": Worker(1, "head", f"{_ONE} {_VOCAB}"),
    },
    "fsdp": {
        "FSDP2": Worker(2, "fsdp", _TWO),
        "nanoshard": Worker(2, "ours", f"{_TWO} --shard-weights"),
    },
    "dp": {
        "DistributedDataParallel": Worker(2, "ddp", _TWO),
        "nanoshard": Worker(2, "ours", _TWO),
    },
    "pp": {
        "torch.distributed.pipelining": Worker(2, "pipelining", _STAGES),
        "nanoshard 1f1b": Worker(2, "ours", _STAGES),
        "nanoshard zero-bubble": Worker(2, "ours", f"{_STAGES} --schedule zero-bubble"),
    },
    "tp": {
        "DTensor": Worker(2, "dtensor", _TWO),
        "nanoshard": Worker(2, "ours", f"{_TWO} --tp 2"),
    },
    "experts": {
        "dense": Worker(1, "ours", _ONE),
        "top-2": Worker(1, "ours", f"{_ONE} --n-expert 8 --ffn-hidden 512"),
    },
    "bitwise": {
        "--no-bitwise": Worker(1, "ours", f"{_ONE} --micro-batch-size 8 --no-bitwise"),
        "--bitwise": Worker(1, "ours", f"{_ONE} --micro-batch-size 8 --bitwise"),
    },
    "documents": {
        "one": Worker(1, "ours", _LONG),
        "of about 256 tokens": Worker(1, "documents", _LONG),
    },
    "save": {
        "torch.distributed.checkpoint": Worker(2, "save-dcp", "--device cpu"),
        "bare write and fsync": Worker(2, "save-bare", "--device cpu"),
        "nanoshard": Worker(2, "save", "--device cpu"),
    },
}


def _against_nanogpt(dtype: str, large_vocabulary: bool) -> _Row:
    theirs = f"{_NANOGPT} --batch_size=8 --max_iters=6 --eval_iters=1 --dtype={dtype}"
    ours = f"{_ONE} --dtype {dtype}"
    if large_vocabulary:
        theirs += " --dataset=shakespeare"  # it takes 50,304 wherever the data has no meta.pkl
        ours += f" {_VOCAB}"
    return {
        "nanoGPT compiled": NanoGPT(f"{theirs} --compile=True"),
        "nanoGPT eager": NanoGPT(f"{theirs} --compile=False"),
        "nanoshard compiled": Worker(1, "ours", f"{ours} --compile"),
        "nanoshard eager": Worker(1, "ours", ours),
    }


COMPARISONS["step"] = _against_nanogpt("float32", large_vocabulary=False)
COMPARISONS["vocab"] = _against_nanogpt("float32", large_vocabulary=True)
if torch.cpu._is_avx512_bf16_supported():
    COMPARISONS["step-bfloat16"] = _against_nanogpt("bfloat16", large_vocabulary=False)
    COMPARISONS["vocab-bfloat16"] = _against_nanogpt("bfloat16", large_vocabulary=True)

_124M = "--config configs/gpt_124m.toml --global-batch-size 256 --stop-after 12"
_1B = "--config configs/llama_1b.toml --global-batch-size 32 --stop-after 7"
ON_A_GPU: dict[str, _Row] = {
    "gpu": {
        "nanoGPT": NanoGPT(
            "--dataset=shakespeare --batch_size=64 --gradient_accumulation_steps=4 "
            "--max_iters=11 --eval_iters=1"
        ),
        "nanoshard": Worker(1, "ours", _124M),
    },
    "gpu-documents": {
        "one": Worker(1, "ours", _124M),
        "of about 256 tokens": Worker(1, "documents", _124M),
    },
    "gpu-experts": {
        "dense": Worker(1, "ours", _124M),
        "top-2": Worker(1, "ours", f"{_124M} --n-expert 8 --ffn-hidden 1024"),
    },
    "gpu-1b": {"nanoshard": Worker(1, "ours", _1B)},
}
if torch.cuda.is_available():
    COMPARISONS |= ON_A_GPU

ON_REQUEST = ("memory", "context", "scale")
_MEMORY = f"{_ONE} --n-layer 8 --n-head 8 --n-embd 512 --micro-batch-size 2 --stop-after 3"
_CONTEXT = f"{_LONG} --n-layer 4 --n-embd 256 --n-head 8 --n-kv-head 2 --seq-len 4096"
_LAYOUTS = [(1, ""), (1, "--recompute"), (4, "--optimizer-instances 4")]
for n in 2, 4:
    _LAYOUTS += [(n, ""), (n, f"--tp {n}"), (n, f"--pp {n}"), (n, "--shard-weights")]
_LAYOUTS += [(n, f"--n-expert 8 --ffn-hidden 704 --ep {n}") for n in (1, 2, 4)]
COMPARISONS["memory"] = {
    f"{n} x {flags}": Worker(n, "ours", f"{_MEMORY} {flags}") for n, flags in _LAYOUTS
}
COMPARISONS["context"] = {f"--cp {n}": Worker(n, "ours", f"{_CONTEXT} --cp {n}") for n in (1, 2, 4)}
COMPARISONS["scale"] = {
    "10.8 M": Worker(1, "ours", _ONE),
    "107 M": Worker(1, "ours", f"{_ONE} --n-layer 15 --n-embd 768 --n-head 12"),
}
