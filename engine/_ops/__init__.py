"""The device that a model computes on, and the kernels that run there.

Start at `device.py`. Its `DeviceOps` places tensors and allocates the KV cache, and holds the
`Kernels` (`kernels.py`) and the `WeightPacker` (`packing.py`) that go together. The kernels have
three implementations: `reference/` in plain torch, `cpu/` in C, and `cuda/` in Triton.

Everything here runs on the scheduler thread, or on the main thread of a further rank.
"""
