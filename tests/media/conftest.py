import pytest

from media import Loader, Policy, Pool


@pytest.fixture
async def make_loader(anyio_backend):
    """Builds a loader from policy fields. With one thread a pool, any starvation is a hang."""
    async with Pool("io", 1) as io, Pool("cpu", 1) as cpu:
        yield lambda **fields: Loader(Policy(**fields), io, cpu)
