"""What every family promises holds for the general one too. The sweep has its parity."""

import functools
import gc
import json
import shutil
import weakref

import anyio
import pytest
import transformers
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file, save_file

from bench.checkpoints.any_type.checkpoints import build
from bench.harness.inputs import image_part, user
from bench.harness.reference import Reference
from engine import Engine, InvalidRequestError, MediaInputs, Placeholder, Preprocessed, StartupError
from engine import Layout as TensorLayout
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.text_model import TextModel
from engine._models.towers.slices import SlicedLinear
from tests.engine.asking import Gate, assert_matches, greedy, image, together, until_idle
from tests.engine.oracle import oracle

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        Version(transformers.__version__) < Version("5.27"), reason="the recipes are for 5.27"
    ),
]


@pytest.fixture
def anyio_backend():  # the family has no part in the loop
    return "asyncio"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda kind: build(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize(
    ("kind", "impl"),
    [("qwen3_vl", "general"), ("qwen3_5", "general"), ("qwen2_5_vl", "transformers")],
)
async def test_a_family_of_ours_can_be_forced_through_it(checkpoint, kind, impl):
    a, b = image(1, (200, 90)), image(2, (70, 150))
    chats = [user(a, "and", b, "Which?"), user(b, a, "Which?"), user("None.")]
    async with Engine(checkpoint(kind), model_impl=impl, max_num_batched_tokens=20) as engine:
        outputs = await together(engine, chats * 2, greedy())
        assert engine.stats().encoder_tiles_total == 2 and engine.stats().cached_tokens_total
        assert isinstance(engine._inputs._model.decoder, TextModel) == (impl == "transformers")
        assert set(engine.info.placeholder_token_ids) == {"image"}
    for chat, output in zip(chats * 2, outputs, strict=True):
        assert_matches(output, oracle(checkpoint(kind)).greedy(chat, 8))


async def test_a_cancel_stops_the_tower_and_a_closed_engine_keeps_no_weight(tiny, monkeypatch):
    gate, chat = Gate(monkeypatch, SlicedLinear, "forward", 3), user(image(1), "What?")
    async with Engine(tiny("internvl")) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.generate, chat, greedy())
            await gate.reached()
            tasks.cancel_scope.cancel()
        gate.open()
        await until_idle(engine)
        assert (gate.calls, engine.stats().encoder_tiles_total) == (4, 0)
        expected = Reference(tiny("internvl")).greedy(chat, 8)
        assert_matches(await engine.generate(chat, greedy()), expected)
        table = weakref.ref(engine._inputs._model.family.encoder._model.modules.embedding_table)
    gc.collect()
    assert table() is None


async def test_an_encoder_by_itself_makes_what_a_whole_model_takes(tiny):
    model = tiny("paddleocr_vl")
    async with Engine(model, encode_only=True) as engine:
        encoded = await engine.encode(image(1))
    async with Engine(model) as engine:
        chat = user({"type": "image_embeds", "image_embeds": encoded}, "What?")
        output = await engine.generate(chat, greedy())
    assert_matches(output, Reference(model).greedy(user(image(1), "What?"), 8))


@pytest.mark.parametrize("says", [True, False])
async def test_the_cost_from_a_header_covers_the_tensors(tiny, monkeypatch, says):
    if not says:
        monkeypatch.setattr(HfProcessor, "estimate_tokens", lambda *_: 1)  # which is wrong
    async with Engine(tiny("llava_onevision")) as engine:
        family = engine._inputs._model.family
        options, token = family.options({}, False), family.embedding_tokens["image"]
        for size in ((1, 1), (900, 50), (333, 777), (2500, 2000)):
            cost = family.image.cost(*size, options)
            tensors = family.image.process(Image.new("RGB", size), options).tensors
            assert cost.bytes >= sum(each.nbytes for each in tensors.values())
            tokens = (tensors["input_ids"] == token).sum()
            assert cost.tokens == tokens if says else cost.tokens <= tokens


async def test_an_image_shrinks_for_low_detail_an_option_or_a_short_context(tmp_path):
    model = build(tmp_path, "paddleocr_vl")
    processor = transformers.AutoProcessor.from_pretrained(model)
    processor.image_processor.size["longest_edge"] = 10**6
    processor.save_pretrained(model)
    async with Engine(model, max_model_len=600) as engine:

        async def tokens(part, **options):
            return len((await engine.tokenize(user(part), **options)).token_ids)

        large = image(1, (900, 900))
        assert await tokens(large | {"detail": "low"}) == await tokens(image(1, (512, 512)))
        small = await tokens(large, mm_processor_kwargs={"max_pixels": 400 * 400})
        assert small == await tokens(image(1, (400, 400)))
        async with engine.stream(user(large, "What?"), greedy()) as stream:
            assert (await stream.read_all()).usage.prompt_tokens < 600 and stream.scaled_media


async def test_what_it_does_not_take_is_refused(tiny):
    async with Engine(tiny("internvl")) as engine:
        with pytest.raises(InvalidRequestError, match="no preprocessed form"):
            await engine.preprocess(user(image(1)))
        layouts = {"pixel_values": TensorLayout("batched")}
        given = MediaInputs([Placeholder(0, 1)], {"pixel_values": [[0.0]]}, layouts)
        with pytest.raises(InvalidRequestError, match="no preprocessed tensors"):
            await engine.generate(Preprocessed([1, 2], {"image": given}), greedy())
        with pytest.raises(InvalidRequestError, match="does not take video"):
            await engine.generate(user({"type": "video", "video": b""}), greedy())
        with pytest.raises(InvalidRequestError, match="max_pixels"):
            await engine.generate(user(image_part("")), mm_processor_kwargs={"num_crops": 999})


@pytest.mark.parametrize("fault", ["lacks", "unexpected"])
async def test_a_missing_or_unexpected_weight_stops_the_load(tiny, tmp_path, fault):
    folder = shutil.copytree(tiny("internvl"), tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    name = next(name for name in weights if "projector" in name)
    weights[name + "s" * (fault == "unexpected")] = weights[name].clone()
    weights = {n: t for n, t in weights.items() if fault != "lacks" or n != name}
    save_file(weights, tmp_path / "changed")
    (tmp_path / "changed").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"{fault} .*projector"):
        async with Engine(folder):
            pass


async def test_a_text_model_that_mixes_tokens_past_attention_is_refused(tiny, monkeypatch):
    mlp = transformers.models.qwen2.modeling_qwen2.Qwen2MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(StartupError, match="passes more between tokens"):
        async with Engine(tiny("internvl"), model_impl="transformers"):
            pass


async def test_llava_with_another_text_model_is_general_and_keeps_its_own_logits(tmp_path):
    text = {"model_type": "granite", "logits_scaling": 4.0, "embedding_multiplier": 3.0}
    folder, chat = build(tmp_path, "llava", text_config=text), user(image(1), "What?")
    assert json.loads((folder / "config.json").read_text())["text_config"]["logits_scaling"] == 4
    async with Engine(folder) as engine:
        assert_matches(await engine.generate(chat, greedy()), Reference(folder).greedy(chat, 8))
