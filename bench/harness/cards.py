"""The GPUs that can be simulated."""

from types import MappingProxyType
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: int  # 90 stands for sm_90
    shared_kib: int  # the most shared memory that one block may opt into
    memory_mib: int  # as CUDA reports it, which is a little less than nvidia-smi does
    memory_khz: int  # with the bus, `transformers` picks its experts' code by this
    bus_bits: int


CARDS = MappingProxyType(
    {
        "h100": Card("NVIDIA H100 80GB", 90, 227, 81008, 2_619_000, 5120),
        "a100": Card("NVIDIA A100 80GB", 80, 163, 81050, 1_593_000, 5120),
        "l4": Card("NVIDIA L4", 89, 99, 22579, 6_251_000, 192),
        "rtx4090": Card("NVIDIA GeForce RTX 4090", 89, 99, 24207, 10_501_000, 384),
    }
)
