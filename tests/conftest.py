import functools
import gc
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from engine import usable_cores
from tests import forked

# With a GPU at hand, only the tests of the CUDA path use it.
os.environ["FOVEAL_DEVICE"] = "cpu"
# `auto` depends on the processor. The tests of bf16 ask for it, and so can this variable.
os.environ.setdefault("FOVEAL_DTYPE", "float32")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test processes share the cores
if num_workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # Each worker computes on its share of the cores. The kernels' tests choose their own threads.
    os.environ["FOVEAL_THREADS"] = str(max(1, usable_cores() // num_workers))
    os.environ["OMP_NUM_THREADS"] = os.environ["FOVEAL_THREADS"]
    os.environ["FOVEAL_CPU_WORKERS"] = str(usable_cores())
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long files first, so that neither worker is left with one at the end."""
    long = (
        "test_parity.py",
        "test_install.py",
        "test_bench.py",
        "test_cuda.py",
        "test_lifecycle.py",
        "test_readme.py",
    )
    items.sort(key=lambda item: item.path.name not in long)


def pytest_collection_finish():
    """Keep the million objects that the imports have made out of every later collection."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def servers_start_warm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.harness.server.Server.launch", forked.launch)
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test's random tensors then do not depend on the tests that ran before it."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture
def cold(monkeypatch):
    """For a test whose servers must start as a user's do."""
    monkeypatch.setattr("bench.harness.server.Server.launch", subprocess.Popen)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from bench.checkpoints import tiny

    return tiny.smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def tiny_llm(tmp_path_factory):
    from bench.checkpoints import tiny

    return tiny.text_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The tiny checkpoint of a family, built when it is first asked for."""
    from bench.checkpoints import tiny, tiny_gemma, tiny_lfm, tiny_phi

    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "wide_moe":  # its sizes are whole groups of quantised weights
            sizes = {"hidden_size": 64, "intermediate_size": 192, "moe_intermediate_size": 64}
            traits = tiny.qwen_config_fields("qwen3_moe") | sizes | {"num_key_value_heads": 1}
            return tiny.text_model(folder, "qwen3_moe", **traits, attention_bias=True)
        if kind in ("qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"):
            return tiny.text_model(folder, kind, **tiny.qwen_config_fields(kind))
        if kind.startswith("lfm"):  # as in `lfm2` and `lfm2_vl-2.5`
            model_type, *version = kind.split("-")
            return getattr(tiny_lfm, model_type)(folder, *version)
        if "_vl" in kind or kind.startswith(("qwen3_5", "qwen4")):
            return tiny.qwen_vl(folder, kind, tied=kind == "qwen2_vl")
        if kind.startswith("gemma4"):  # as in `gemma4-e2b` and `gemma4_text-dense`
            model_type, form = kind.split("-")
            return getattr(tiny_gemma, model_type)(folder, form)
        if kind == "mistral3":
            return tiny.pixtral(folder, kind)
        if kind == "phi4mm":
            return tiny_phi.phi4mm(folder, build("phi4_multimodal"))
        return getattr(tiny_phi if kind.startswith("phi") else tiny, kind)(folder)

    return build


@pytest.fixture
def origin():
    from tests.media.origin import Origin

    with Origin() as origin:
        yield origin
