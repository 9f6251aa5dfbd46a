"""A card or a machine that cannot run the kernels gets one message, which has the way out."""

import shutil
import sys

import pytest
import torch

from bench.harness.cards import CARDS
from engine import Engine, StartupError
from tests.engine.gpu import ask_about_everything, assert_same

pytestmark = pytest.mark.anyio

T4 = CARDS["l4"]._replace(name="Tesla T4", capability=75, shared_kib=64, memory_mib=15360)


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("sm_75", r"sm_80 \(Ampere\) or later, and this is sm_75"),
        ("ROCm", "built for ROCm"),
        ("no compiler", "Failed to find C compiler.*headers are missing, install them"),
        ("no Triton", "cannot be imported.*install the version of Triton"),
    ],
)
async def test_the_start_up_stops_before_it_loads_and_the_way_out_works(
    checkpoint, simulator, small_gpu_engine, monkeypatch, caplog, tmp_path, obstacle, cause
):
    model = checkpoint("qwen3_vl")
    async with Engine(model) as engine:
        expected = await ask_about_everything(engine)
    shutil.copy(model / "config.json", tmp_path)  # Any load would fail for lack of the rest.
    caplog.clear()
    with simulator.simulate(T4 if obstacle == "sm_75" else CARDS["l4"]) as gpu:
        if obstacle == "ROCm":
            monkeypatch.setattr(torch.version, "hip", "7.0")
        elif obstacle == "no compiler":
            monkeypatch.setenv("CC", "no-such-compiler")
        elif obstacle == "no Triton":
            monkeypatch.setitem(sys.modules, "engine._ops.cuda.device", None)
        with pytest.raises(
            StartupError, match=f"^device: .*{cause}.*device=cpu.*gpu_kernels=torch"
        ):
            async with Engine(tmp_path, device="auto"):
                pass
        assert not caplog.records
        async with small_gpu_engine(model, gpu_kernels="torch", max_num_seqs=4) as engine:
            assert (engine.info.device, engine.info.kernels) == ("cuda", "torch")
            assert_same(await ask_about_everything(engine), expected)
    assert not gpu.violations
