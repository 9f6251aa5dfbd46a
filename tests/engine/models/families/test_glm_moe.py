"""GLM-4.5V and GLM-4.6V on our layers against `transformers`."""

import re

import pytest
import transformers
from packaging.version import Version

from bench.checkpoints import quantised_copies
from bench.checkpoints.tiny_glm import glm_moe, with_mtp_layer
from bench.harness.inputs import user
from bench.harness.reference import Reference
from engine import Engine, StartupError
from engine._ops.quantised_matrix import to_int8
from tests.engine.asking import assert_matches, greedy, image, lined_up
from tests.engine.schemes import SCHEMES

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="its recipes"),
]

CHATS = [user(image(1), "and", image(2, (70, 200)), "Which?"), user("Hi")]
PROJECTION = re.compile(r".*language_model\.layers\..*_proj\.weight")
# AWQ leaves the dense layer, whose width is no multiple of its groups, and the shared experts.
AWQ_PROJECTION = re.compile(rf"(?!.*(layers\.0\.|shared_experts)){PROJECTION.pattern}")


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return glm_moe(tmp_path_factory.mktemp("glm4v_moe"))


async def assert_equals_transformers(engine, folder, count=6):
    reference = Reference(folder)
    outputs = await lined_up(engine, CHATS, greedy(count))
    for output, chat in zip(outputs, CHATS, strict=True):
        assert_matches(output, reference.greedy(chat, count))


def routed_experts(engine):
    return engine._inputs._model.decoder._layers._layers[1]._mlp._experts._weights


async def test_the_mtp_layer_is_passed_over_and_no_other_is(model, tmp_path):
    tensors = with_mtp_layer(quantised_copies.read(model))
    served = quantised_copies.write(model, tmp_path / "mtp", tensors)
    async with Engine(served, max_num_batched_tokens=40) as engine:
        await assert_equals_transformers(engine, model)
        assert engine._inputs._model.decoder.is_moe

    del tensors["model.language_model.layers.3.enorm.weight"]
    with pytest.raises(StartupError, match=r"unexpected weight, layers\.3\."):
        async with Engine(quantised_copies.write(model, tmp_path / "deeper", tensors)):
            pass


async def test_glm46v_with_fused_experts_in_one_group(tmp_path):
    model = glm_moe(tmp_path, "glm46v", n_group=1, topk_group=1, first_k_dense_replace=0)
    async with Engine(model) as engine:
        await assert_equals_transformers(engine, model)
        assert routed_experts(engine).top == 3


async def test_int8_at_load_equals_the_rounded_checkpoint(model, tmp_path):
    tensors = quantised_copies.read(model)
    for name in [*filter(PROJECTION.fullmatch, tensors), "lm_head.weight"]:
        codes, scales = to_int8(tensors[name])
        tensors[name] = (codes * scales.float()).flatten(1)[:, : tensors[name].shape[1]]
    rounded = quantised_copies.write(model, tmp_path / "rounded", tensors)
    async with Engine(model, quantization="int8") as engine:
        await assert_equals_transformers(engine, rounded)


def quantised_twins(model, folder, scheme, chosen):
    config = SCHEMES[scheme]
    stored, plain = quantised_copies.quantise(
        quantised_copies.read(model), config, chosen.fullmatch
    )
    served = quantised_copies.write(model, folder / "served", stored, quantization_config=config)
    return served, quantised_copies.write(model, folder / "plain", plain)


async def test_an_awq_checkpoint_on_two_ranks(model, tmp_path):
    served, plain = quantised_twins(model, tmp_path, "awq", AWQ_PROJECTION)
    async with Engine(served, tensor_parallel_size=2) as engine:
        await assert_equals_transformers(engine, plain)
        down = routed_experts(engine).down
        assert (down.bits, down.inputs) == (4, 32)


async def test_an_fp8_checkpoint_on_the_simulated_gpu(model, tmp_path, gpu, on_gpu):
    served, plain = quantised_twins(model, tmp_path, "fp8 by rows", PROJECTION)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "num_speculative_tokens": 0}
    async with on_gpu(served, **settings) as engine:
        replays = gpu.replays if gpu else -1
        await assert_equals_transformers(engine, plain, count=2)
        assert routed_experts(engine).down.code_type == "fp8"
    assert gpu is None or gpu.replays > replays


async def test_shares_that_are_not_normalised_stay_with_transformers(tmp_path):
    model = glm_moe(tmp_path, norm_topk_prob=False)
    async with Engine(model) as engine:
        await assert_equals_transformers(engine, model)


async def test_groups_that_are_too_small_are_refused(tmp_path):
    with pytest.raises(StartupError, match="cannot take 3 of 12 experts from 1 of 6 equal groups"):
        async with Engine(glm_moe(tmp_path, n_group=6, topk_group=1)):
            pass
