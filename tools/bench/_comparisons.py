"""What tools.bench compares. In each row, the others are measured against the first contender.

A contender is `nanoGPT` or `train.py` with its flags, or else a number of ranks with the arguments
of tools/bench/_worker.py.
"""

import torch

_SIZE = "--n-layer 6 --n-embd 384 --n-head 6 --seq-len 256 --device cpu"  # 10.8 M parameters
_ONE, _TWO = f"{_SIZE} --global-batch-size 8", f"{_SIZE} --global-batch-size 16"
_LONG = f"{_SIZE} --seq-len 2048 --global-batch-size 1"
_STAGES = f"{_TWO} --pp 2 --micro-batch-size 4"
_VOCAB = "--vocab-size 50304 --tie-embeddings"
_NANOGPT = "nanoGPT config/train_shakespeare_char.py --device=cpu --dropout=0.0 --log_interval=1"

COMPARISONS = {
    "loss": {  # the flags that nanoGPT's README gives for a CPU
        "nanoGPT": f"{_NANOGPT} --compile=False --eval_iters=20 --block_size=64 --batch_size=12 "
        "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000",
        "nanoshard": "train.py --config configs/shakespeare_cpu.toml --device cpu --log-every 1",
    },
    "head": {"matmuls": f"1 head-bare {_ONE} {_VOCAB}", "head and loss": f"1 head {_ONE} {_VOCAB}"},
    "fsdp": {"FSDP2": f"2 fsdp {_TWO}", "nanoshard": f"2 ours {_TWO} --shard-weights"},
    "dp": {"DistributedDataParallel": f"2 ddp {_TWO}", "nanoshard": f"2 ours {_TWO}"},
    "pp": {
        "torch.distributed.pipelining": f"2 pipelining {_STAGES}",
        "nanoshard 1f1b": f"2 ours {_STAGES}",
        "nanoshard zero-bubble": f"2 ours {_STAGES} --schedule zero-bubble",
    },
    "tp": {"DTensor": f"2 dtensor {_TWO}", "nanoshard": f"2 ours {_TWO} --tp 2"},
    "experts": {"dense": f"1 ours {_ONE}", "top-2": f"1 ours {_ONE} --n-expert 8 --ffn-hidden 512"},
    "bitwise": {
        b: f"1 ours {_ONE} --micro-batch-size 8 {b}" for b in ("--no-bitwise", "--bitwise")
    },
    "documents": {"one": f"1 ours {_LONG}", "of about 256 tokens": f"1 documents {_LONG}"},
    "save": {
        "torch.distributed.checkpoint": "2 save-dcp --device cpu",
        "bare write and fsync": "2 save-bare --device cpu",
        "nanoshard": "2 save --device cpu",
    },
}

# nanoGPT has its vocabulary of 50,304 wherever the data has no meta.pkl.
_LARGE = "vocab", "--dataset=shakespeare", _VOCAB
for dtype in ["float32", "bfloat16"] if torch.cpu._is_avx512_bf16_supported() else ["float32"]:
    for name, theirs, ours in ("step", "", ""), _LARGE:
        theirs = f"{_NANOGPT} --batch_size=8 --max_iters=6 --eval_iters=1 --dtype={dtype} {theirs}"
        COMPARISONS[name if dtype == "float32" else f"{name}-{dtype}"] = {
            "nanoGPT compiled": f"{theirs} --compile=True",
            "nanoGPT eager": f"{theirs} --compile=False",
            "nanoshard compiled": f"1 ours {_ONE} {ours} --dtype {dtype} --compile",
            "nanoshard eager": f"1 ours {_ONE} {ours} --dtype {dtype}",
        }

if torch.cuda.is_available():
    COMPARISONS["gpu"] = {
        "nanoGPT": "nanoGPT --dataset=shakespeare --batch_size=16 --gradient_accumulation_steps=4 "
        "--max_iters=20 --eval_iters=1",
        "nanoshard": "1 ours --config configs/gpt_124m.toml --global-batch-size 64 "
        "--micro-batch-size 16 --stop-after 21",
    }

ON_REQUEST = ("memory", "context", "scale")
_MEMORY = f"{_ONE} --n-layer 8 --n-head 8 --n-embd 512 --micro-batch-size 2 --stop-after 3"
_CONTEXT = f"{_LONG} --n-layer 4 --n-embd 256 --n-head 8 --n-kv-head 2 --seq-len 4096"
_LAYOUTS = [(1, ""), (1, "--recompute"), (4, "--optimizer-instances 4")]
_LAYOUTS += [(n, x) for n in (2, 4) for x in ("", f"--tp {n}", f"--pp {n}", "--shard-weights")]
_LAYOUTS += [(n, f"--n-expert 8 --ffn-hidden 704 --ep {n}") for n in (1, 2, 4)]
_TENFOLD = {"10.8 M": "", "107 M": "--n-layer 15 --n-embd 768 --n-head 12"}
COMPARISONS["memory"] = {f"{n} x {flags}": f"{n} ours {_MEMORY} {flags}" for n, flags in _LAYOUTS}
COMPARISONS["context"] = {f"--cp {n}": f"{n} ours {_CONTEXT} --cp {n}" for n in (1, 2, 4)}
COMPARISONS["scale"] = {size: f"1 ours {_ONE} {flags}" for size, flags in _TENFOLD.items()}
