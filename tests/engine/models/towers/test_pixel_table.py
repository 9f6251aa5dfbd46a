"""Pixels are bytes inside the engine, and the processor's own floats outside it."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from bench.harness.inputs import draw_image, user
from engine import Engine, MediaInputs, Preprocessed, Settings
from engine._models.families.smolvlm import SMOLVLM
from tests.engine.asking import greedy, image, logprobs
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "smolvlm", "llava", "llama4"])
async def test_an_image_is_held_as_bytes_and_given_as_the_processor_gives_it(checkpoint, kind):
    noise = np.random.default_rng(0).integers(0, 256, (301, 517, 3), np.uint8)
    chat = user({"type": "image", "image": Image.fromarray(noise)})
    expected = oracle(checkpoint(kind)).inputs(chat)["pixel_values"].float()
    async with Engine(checkpoint(kind)) as engine:
        given = await engine.preprocess(chat)
        assert torch.equal(
            given.media["image"].tensors["pixel_values"].flatten(), expected.flatten()
        )
        values = expected.numel() // (2 if kind.startswith("qwen") else 1)  # of one frame
        assert values < engine.stats().media_cache_bytes < 1.1 * values
        await engine.generate(chat, greedy(1))
        tiles = engine.stats().encoder_tiles_total
        assert (await engine.generate(given, greedy(1))).usage.cached_tokens
        assert engine.stats().encoder_tiles_total == tiles


async def test_a_videos_frames_are_given_as_the_processor_gives_them(checkpoint):
    frames = [draw_image(n, 150, 70) for n in range(3)]
    videos = oracle(checkpoint("qwen2_vl")).processor.video_processor
    expected = videos([frames], do_sample_frames=False, return_tensors="pt")
    async with Engine(checkpoint("qwen2_vl")) as engine:
        given = await engine.preprocess(user({"type": "video", "video": frames}))
    for name in ("pixel_values_videos", "video_grid_thw"):
        assert torch.equal(given.media["video"].tensors[name], expected[name])


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm"])
async def test_a_callers_bytes_are_values_and_not_pixels(checkpoint, kind):
    async with Engine(checkpoint(kind)) as engine:
        given = await engine.preprocess(user(image(1, detail="low")))
        inputs, outputs = given.media["image"], []
        values = torch.randint_like(inputs.tensors["pixel_values"], 3)
        for dtype in (torch.float32, torch.uint8):
            tensors = {**inputs.tensors, "pixel_values": values.to(dtype)}
            media = {"image": MediaInputs(inputs.placeholders, tensors, inputs.layouts)}
            prompt = Preprocessed(given.token_ids, media)
            outputs.append(await engine.generate(prompt, greedy(), cache_salt=str(dtype)))
    assert logprobs(outputs[0]) == logprobs(outputs[1])


def test_a_processor_that_works_in_numpy_serves_too(tiny_vlm, monkeypatch):
    processor = transformers.AutoProcessor.from_pretrained(tiny_vlm)
    images = transformers.AutoImageProcessor.from_pretrained(tiny_vlm, backend="pil")
    processor.image_processor = images
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda folder: processor)
    family = SMOLVLM.build(tiny_vlm, Settings())
    tensors = family.image.process(draw_image(1, 128, 96), family.options({}, False)).tensors
    expected = images([[draw_image(1, 128, 96)]], return_tensors="pt")["pixel_values"][0]
    assert tensors["pixel_values"].dtype is torch.uint8
    assert torch.equal(family.exported("image", tensors)["pixel_values"], expected)
