"""A request may lower the size that the engine's own options set, and cannot raise it."""

import pytest

from bench.harness.inputs import draw_image, user
from engine import Engine, InvalidRequestError
from tests.engine.asking import greedy, image
from tests.media.documents import drawing, pdf

pytestmark = pytest.mark.anyio

PART = "messages[0].content[0]"
LARGE = image(1, (640, 480))
CLIP = {"type": "video", "video": [draw_image(number, 320, 240) for number in range(2)]}
PAGE = {"type": "file", "file": pdf(drawing(1))}
MOST = 200 * 200


@pytest.fixture
def anyio_backend():  # the ceiling has no part in the loop
    return "asyncio"


async def sized(engine, part, options=None):
    """Return the prompt's tokens, and whether the part was reported as scaled."""
    output = await engine.generate(user(part), greedy(1), mm_processor_kwargs=options)
    return output.usage.prompt_tokens, PART in output.scaled_media


@pytest.mark.parametrize("own", [{"max_pixels": MOST}, {"size": {"longest_edge": MOST}}])
async def test_no_spelling_lifts_qwens_bound_and_each_lowers_it(checkpoint, own):
    async with Engine(checkpoint("qwen2_5_vl"), mm_processor_kwargs=own) as engine:
        for part in (LARGE, CLIP, PAGE):
            most, scaled = await sized(engine, part)
            assert not scaled
            for more in ({"max_pixels": 10**6}, {"size": {"longest_edge": 10**6}}):
                assert await sized(engine, part, more) == (most, True)
            for less in ({"max_pixels": MOST // 4}, {"size": {"longest_edge": MOST // 4}}):
                tokens, scaled = await sized(engine, part, less)
                assert tokens < most and not scaled
        assert await sized(engine, LARGE, {"size": {"shortest_edge": 1}}) == await sized(
            engine, LARGE
        )

        small = image(1, (64, 48))
        usual, _ = await sized(engine, small)
        assert await sized(engine, small, {"max_pixels": 10**6}) == (usual, False)
        assert await sized(engine, small, {"min_pixels": 10**6}) == (usual, True)
        tokens, scaled = await sized(engine, small, {"min_pixels": MOST // 2})
        assert tokens > usual and not scaled


@pytest.mark.parametrize(
    ("kind", "own", "more"),
    [
        ("smolvlm", {"do_image_splitting": False}, {"do_image_splitting": True}),
        ("gemma4-e2b", {"max_soft_tokens": 70}, {"max_soft_tokens": 140}),
        ("llama4", {"max_patches": 1}, {"max_patches": 4}),
        ("phi3_v", {"num_crops": 1}, {"num_crops": 4}),
        ("pixtral", {"max_pixels": 1024}, {"max_pixels": 10**6}),
    ],
)
async def test_every_family_keeps_its_ceiling(checkpoint, kind, own, more):
    async with Engine(checkpoint(kind), mm_processor_kwargs=own) as engine:
        most, _ = await sized(engine, LARGE)
        assert await sized(engine, LARGE, more) == (most, True)
        assert await sized(engine, LARGE, own) == (most, False)


async def test_where_nothing_may_be_scaled_a_request_for_more_gets_the_limit(checkpoint):
    settings = {"mm_processor_kwargs": {"max_pixels": MOST}, "scale_media_to_fit": False}
    async with Engine(checkpoint("qwen2_5_vl"), **settings) as engine:
        with pytest.raises(InvalidRequestError, match=f'allow: {{"max_pixels":{MOST}}}'):
            await sized(engine, LARGE, {"max_pixels": 10**6})
