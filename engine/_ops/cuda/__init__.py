"""The Triton kernels for NVIDIA's GPUs, and the device that runs them.

`kernels.py` implements the `Kernels` protocol. A file named `*_kernels.py` holds Triton code, and
the file of the same topic beside it has the host code that launches it.
"""
