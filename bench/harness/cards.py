"""The properties of the GPUs that `bench.simulator` can stand in for."""

from types import MappingProxyType
from typing import NamedTuple


class Card(NamedTuple):
    """A model of GPU, as CUDA describes it."""

    name: str
    capability: int  # 90 stands for sm_90.
    shared_kib: int  # A thread block may opt into this much shared memory.
    memory_mib: int  # This is CUDA's figure, which is a little less than nvidia-smi's.
    # `transformers` picks its implementation of experts by the memory's clock and bus width.
    memory_khz: int
    bus_bits: int


CARDS = MappingProxyType(
    {
        "h100": Card(
            name="NVIDIA H100 80GB",
            capability=90,
            shared_kib=227,
            memory_mib=81008,
            memory_khz=2_619_000,
            bus_bits=5120,
        ),
        "a100": Card(
            name="NVIDIA A100 80GB",
            capability=80,
            shared_kib=163,
            memory_mib=81050,
            memory_khz=1_593_000,
            bus_bits=5120,
        ),
        "l4": Card(
            name="NVIDIA L4",
            capability=89,
            shared_kib=99,
            memory_mib=22579,
            memory_khz=6_251_000,
            bus_bits=192,
        ),
        "rtx4090": Card(
            name="NVIDIA GeForce RTX 4090",
            capability=89,
            shared_kib=99,
            memory_mib=24207,
            memory_khz=10_501_000,
            bus_bits=384,
        ),
    }
)
