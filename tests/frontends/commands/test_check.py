"""`foveal check`."""

import shutil

import anyio
import pytest

from engine import Engine, Settings, StartupError
from engine._models.layers.rope import Rope
from frontends._commands.check import check, dtype_to_check
from frontends.cli import parser
from tests.engine.schemes import twins


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe", "qwen2_audio"])
def test_it_prints_the_largest_difference(checkpoint, capsys, kind):
    assert anyio.run(check, Engine(checkpoint(kind)), backend="trio") == 0
    *_, count, difference, verdict = capsys.readouterr().out.splitlines()
    assert count.startswith("16 of 16") and verdict == "It agrees, within 0.001"
    assert 0 < float(difference.split()[-1]) < 0.001


def test_it_notices_positions_that_are_wrong_only_for_images(checkpoint, capsys, monkeypatch):
    turn = Rope.__call__
    monkeypatch.setattr(Rope, "__call__", lambda rope, at, *rest: turn(rope, at[[0, 2, 1]], *rest))
    assert anyio.run(check, Engine(checkpoint("qwen3_vl"))) == 1
    assert "DIFFERENT: that is over 0.001" in capsys.readouterr().out


def test_phi4_is_compared_only_without_its_lora(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("phi4_multimodal"), tmp_path / "m")
    with pytest.raises(StartupError, match="would leave out its vision-lora"):
        anyio.run(check, Engine(folder))
    shutil.rmtree(folder / "vision-lora")
    assert anyio.run(check, Engine(folder)) == 0


def test_a_quantised_checkpoint_names_the_package_that_transformers_lacks(tiny_llm, tmp_path):
    with pytest.raises(StartupError, match=r"transformers cannot load it: .*pip install"):
        anyio.run(check, Engine(twins(tiny_llm, tmp_path, "gptq")[0]))


def test_modelopts_weights_are_not_compared_as_if_they_had_no_scales(checkpoint, tmp_path):
    with pytest.raises(StartupError, match="cannot read ModelOpt's weights"):
        anyio.run(check, Engine(twins(checkpoint("wide_moe"), tmp_path, "modelopt")[0]))


def test_int4_at_load_is_not_reported_as_a_fault(tiny_llm):
    with pytest.raises(StartupError, match="check the model without it"):
        anyio.run(check, Engine(tiny_llm, quantization="int4"))


def test_a_cpu_is_checked_in_fp32_unless_a_dtype_is_given():
    found = [dtype_to_check(Settings(device="cpu", dtype=dtype)) for dtype in ("auto", "bfloat16")]
    assert found == ["float32", "bfloat16"]


def test_the_model_needs_no_flag():
    assert parser().parse_args(["check", "a/b", "--model-impl", "general"]).model_impl == "general"
