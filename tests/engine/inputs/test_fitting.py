import logging

import pytest

from bench.inputs import picture, user, video_uri
from engine import Engine, InvalidRequestError, SamplingParams
from engine._inputs.fitting import cap
from engine._models.families.family import Cost
from tests.engine.asking import greedy, image, until_idle

pytestmark = pytest.mark.anyio

PART = "messages[0].content[0]"
VIDEO = {"type": "video_url", "video_url": {"url": video_uri(1)}}


async def ask(engine, chat, params, **options):
    async with engine.stream(chat, params, **options) as stream:
        return await stream.read_all(), stream.scaled_media


@pytest.mark.parametrize(
    ("kind", "context", "part"),
    [
        ("qwen3_vl", 64, image(1, (400, 300))),
        ("qwen2_vl", 64, image(1, (400, 300))),
        ("smolvlm", 150, image(1)),  # its embeddings would fit, but not with their marks
        ("smolvlm", 100, image(1)),
        ("llama4", 500, image(1, (700, 700))),
        ("smolvlm", 200, VIDEO),
        ("qwen2_vl", 120, {"type": "video", "video": [picture(n, 400, 300) for n in range(4)]}),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_media_that_would_not_fit_is_scaled_down(checkpoint, caplog, kind, context, part):
    caplog.set_level(logging.INFO, "foveal")
    async with Engine(checkpoint(kind), max_model_len=context) as engine:
        output, scaled = await ask(engine, user(part), greedy(8))
        assert (len(output.token_ids), list(scaled)) == (8, [PART])
        assert context // 4 < output.usage.prompt_tokens
        assert "{} to {}x{}".format(PART, *scaled[PART]) in caplog.text
        output, _ = await ask(engine, user(part), SamplingParams(ignore_eos=True))
        assert len(output.token_ids) >= context // 8
        await until_idle(engine)


async def test_only_what_the_caller_has_not_sized_is_scaled_and_only_if_it_must(checkpoint):
    small, large = image(2, (64, 64)), image(1, (400, 300))
    async with Engine(checkpoint("qwen3_vl"), max_model_len=70) as engine:
        assert (await ask(engine, user(small), greedy(1)))[1] == {}
        assert list((await ask(engine, user(large, small), greedy(1)))[1]) == [PART]
        for chat, options in (
            (user(large), {"mm_processor_kwargs": {"max_pixels": 400 * 300}}),
            (user(large, "A long chat, and more."), {}),
        ):
            with pytest.raises(InvalidRequestError, match="no room for a reply"):
                await ask(engine, chat, greedy(1), **options)


def test_large_pictures_share_what_small_ones_and_sounds_leave():
    pictures = [Cost(tokens, 0, (1, 1)) for tokens in (900, 10, 500)]
    assert [cap([*pictures, Cost(90, 0)], room) for room in (300, 1300, 1500)] == [100, 700, 900]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_max_pixels_bounds_only_the_images_of_qwen3_vl(checkpoint):
    chat = user(image(1, (400, 300)), {"type": "video", "video": [picture(1, 200, 100)] * 2})
    async with Engine(checkpoint("qwen3_vl")) as engine:
        usual = (await engine.tokenize(chat)).media_tokens
        bound = await engine.tokenize(chat, mm_processor_kwargs={"max_pixels": 64 * 64})
    assert (bound.media_tokens[0] < usual[0], bound.media_tokens[1]) == (True, usual[1])
