"""A simulated CUDA device, on which the engine runs unchanged with `device="cuda"`.

Its tensors say that they are on a GPU, and keep their values in host memory. It reports:

- operands on different devices, and host tensors or strided ones in a Triton launch;
- a wait for the device, or a kernel's first compilation, inside a CUDA graph or while serving;
- a graph that uses freed memory, a race between streams, and a missing `record_stream`;
- pinned memory that is reused before its copy has finished;
- running out of memory, in a model of torch's caching allocator.

It cannot see faults inside a compiled kernel, NCCL itself, fla-core, or any timing. It stands on
private hooks of torch's dispatcher, which have no public counterpart.

The simulator has no thread of its own. Its work runs on the thread that calls torch, which is
mostly the scheduler thread.
"""

from bench.harness.cards import CARDS, Card
from bench.simulator.device import Arithmetic, Device
from bench.simulator.patches import simulate

__all__ = ["CARDS", "Arithmetic", "Card", "Device", "simulate"]
