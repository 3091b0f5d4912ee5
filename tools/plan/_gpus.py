"""The GPUs that the planner knows. Their TFLOP/s are in support/speed.py, for the MFU.

The figures are NVIDIA's, as others quote its data sheets: glennklockwood.com/garden/processors for
the A100, the H100, the H200 and the B200, verda.com/blog/gb300-nvl72-architecture for the GB200,
mullet.se for the L40S, and servethehome.com and llmperf.net for the A6000. The other rows have not
been checked against a source. NVIDIA's "80 GB" is about 80 GiB, of which CUDA sees 85 x 10^9 bytes.
"""

from typing import NamedTuple

from support.speed import TFLOPS, find_gpu


class Gpu(NamedTuple):
    name: str
    gigabytes: float  # of memory, in 10^9 bytes
    link: float  # GB/s each way, to the other GPUs of its NVLink domain, or else of its node
    network: float  # GB/s each way for each GPU, between nodes as they are usually built
    per_node: int = 8
    per_domain: int = 0  # the GPUs that `link` joins, if those are more than a node's

    @property
    def tflops(self) -> float:
        return find_gpu(self.name, TFLOPS) or 0.1  # a CPU

    @property
    def linked(self) -> int:
        return max(self.per_node, self.per_domain)


GPUS = [  # the first that matches a name counts
    Gpu("H100 PCIe", 85, 64, 25),
    Gpu("H100 NVL", 100, 64, 25),
    Gpu("H100", 85, 450, 50),
    Gpu("GH200 144G", 150, 50, 50, per_node=1),
    Gpu("GH200", 102, 50, 50, per_node=1),
    Gpu("H200 NVL", 150, 64, 25),
    Gpu("H200", 150, 450, 50),
    Gpu("GB200", 198, 900, 50, per_node=4, per_domain=72),
    Gpu("B200", 191, 900, 50),
    Gpu("A100 PCIe 40GB", 42, 32, 12.5),
    Gpu("A100 PCIe", 85, 32, 12.5),
    Gpu("A100 40GB", 42, 300, 25),
    Gpu("A100", 85, 300, 25),
    Gpu("L40S", 48, 32, 12.5),
    Gpu("A6000", 51, 32, 12.5),
    Gpu("RTX 4090", 25, 32, 12.5),
]
COMMUNICATOR = 0.5e9  # bytes that NCCL may take for each
