"""A pytest plugin with which `make test-asan` runs the kernels that it has built.

It loads before `conftest.py` sets the variables that torch reads, so its imports come late.
"""

import ctypes
import os
from pathlib import Path

import pytest


def pytest_configure():
    import torch

    import engine._ops.cpu

    folder = Path(os.environ["FOVEAL_TEST_KERNELS"]).resolve()
    engine._ops.cpu.__path__.insert(0, str(folder))
    from engine._ops.cpu import _kernels

    assert Path(_kernels.__file__).parent == folder, "the normal build was loaded"
    tensor = torch.empty(3)
    end = ctypes.c_void_p(tensor.data_ptr() + tensor.nbytes)
    is_poisoned = ctypes.CDLL(None)["__asan_address_is_poisoned"]
    assert is_poisoned(end), "AddressSanitizer does not see where a tensor ends"


@pytest.fixture(autouse=True)
def exact_allocations(monkeypatch):
    """An overflow would go unseen in a mapped cache, or in scratch left by a larger call."""
    import torch

    from engine._ops.cpu.device import CpuOps
    from engine._ops.cpu.kernels import CKernels

    no_memory = torch.empty(0)
    scratch = CKernels._scratch
    allocate_pool = CpuOps._allocate_pool

    def new_scratch(self, rows, columns):
        self._scratch_memory = no_memory
        return scratch(self, rows, columns)

    monkeypatch.setattr(CKernels, "_scratch", new_scratch)
    monkeypatch.setattr(CpuOps, "_allocate_pool", lambda *args: allocate_pool(*args).clone())
