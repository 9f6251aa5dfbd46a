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

    from engine._ops.cpu.ops import CpuOps

    no_room = torch.empty(0)
    scratch = CpuOps._scratch
    cache_memory = CpuOps._cache_memory

    def new_scratch(self, rows, columns):
        self._room = no_room
        return scratch(self, rows, columns)

    monkeypatch.setattr(CpuOps, "_scratch", new_scratch)
    monkeypatch.setattr(CpuOps, "_cache_memory", lambda *args: cache_memory(*args).clone())
