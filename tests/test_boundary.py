from pathlib import Path

import pytest
import torch

from tests.boundary import ONEDNN, PACKAGES, violations

ROOT = Path(__file__).parent.parent
# These stand in for the engine's weights or its device, or time its kernels. No user needs that.
INSIDE_THE_ENGINE = {
    ROOT / "bench/checkpoints/random_model.py",
    ROOT / "bench/harness/simulated_server.py",
    ROOT / "bench/suites/gpu/gpu_kernels.py",
    ROOT / "bench/suites/gpu/gpu_layers.py",
    ROOT / "bench/suites/gpu/gpu_quantised.py",
}
INSIDE_THE_ENGINE |= set(ROOT.glob("bench/simulator/*.py"))


@pytest.mark.parametrize("package", PACKAGES)
def test_no_package_uses_a_private_member_of_another(package):
    files = [file for file in (ROOT / package).rglob("*.py") if file not in INSIDE_THE_ENGINE]
    assert files
    found = [f"{file}:{line}" for file in files for line in violations(file.read_text(), package)]
    assert found == []


@pytest.mark.parametrize(
    "planted",
    [
        "engine._fatal_error",
        "self.engine._requests.abort(x)",
        "self._engine._device = None",
        "del engine._device",
        "engine._Engine__secret",
        "getattr(engine, '_fatal_error', None)",
        "hasattr(engine, '_fatal_error')",
        "setattr(self.engine, '_fatal_error', None)",
        "delattr(engine, '_fatal_error')",
        "builtins.getattr(engine, '_device')",
        "object.__setattr__(engine, '_device', 1)",
        "operator.attrgetter('state._device')(engine)",
        "vars(engine)['_device']",
        "engine.__dict__['_device']",
        "import engine._device",
        "import engine.models as models",
        "from engine import _device",
        "from engine._device import DeviceThread",
        "from engine.ops import Ops",
        "from torch._C import Graph",
        "torch.ops.mkldnn._convolution_pointwise",
        "ops._linear_pointwise",
        "importlib.import_module('media._pool')",
    ],
)
def test_a_planted_violation_is_found(planted):
    assert violations(f"import os\n{planted}", "frontends") == [2]


@pytest.mark.parametrize(
    "allowed",
    [
        "self._engine.stats()",
        "getattr(self, '_engine')",
        "getattr(engine, 'fatal_error')",
        "type(engine).__name__",
        "import engine",
        "from engine import Engine",
        "from frontends._server.body import BodyReader",
    ],
)
def test_public_and_own_names_pass(allowed):
    assert violations(allowed, "frontends") == []


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", sorted(ONEDNN))
def test_torch_still_has_the_private_operator(name):
    """The tests of bf16, which would also say so, skip on processors that lack it."""
    assert hasattr(torch.ops.mkldnn, name.rpartition(".")[2])


def test_no_shared_layer_asks_which_model_it_is_in():
    models = ROOT / "engine" / "_models"
    files = [models / "decoder.py", *models.glob("layers/*.py"), *models.glob("towers/*.py")]
    assert [file.name for file in files if "model_type" in file.read_text()] == []
