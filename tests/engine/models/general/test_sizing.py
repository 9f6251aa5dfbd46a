"""A processor's own size options give what `transformers` gives, at a cost that is known ahead."""

import functools

import pytest
import transformers
from packaging.version import Version
from PIL import Image

from bench.checkpoints.any_type.checkpoints import build
from bench.harness.inputs import user
from bench.harness.reference import Reference
from engine import Engine, InvalidRequestError
from tests.engine.asking import assert_matches, greedy, image

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        Version(transformers.__version__) < Version("5.27"), reason="the recipes are for 5.27"
    ),
    pytest.mark.filterwarnings("ignore:Passing `min_pixels`"),
]

PIXELS = {"min_pixels": 112_896, "max_pixels": 150_000}


@pytest.fixture
def anyio_backend():  # the family has no part in the loop
    return "asyncio"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def folder(kind):
        # An image that attends both ways has to fit the window: 280 tokens do, and 560 do not.
        changes = {"text_config": {"sliding_window": 300}} if kind == "gemma4_unified" else {}
        return build(tmp_path_factory.mktemp(kind), kind, **changes)

    return folder


def expected(folder, chat, options):
    reference = Reference(folder)
    processor = reference._processor
    reference._processor = functools.partial(processor, **options)
    for name in ("apply_chat_template", "tokenizer", "model_input_names"):
        setattr(reference._processor, name, getattr(processor, name))
    return reference.greedy(chat, 4)


@pytest.mark.parametrize(
    ("kind", "options", "refused"),
    [
        ("paddleocr_vl", PIXELS, {"min_pixels": 1 << 25}),
        ("gemma4_unified", {"max_soft_tokens": 280}, {"max_soft_tokens": 560}),
        ("gemma3", {"do_pan_and_scan": True}, {"pan_and_scan_max_num_crops": 1000}),
        ("internvl", {"min_patches": 2, "max_patches": 3}, {"min_patches": 9, "max_patches": 3}),
    ],
)
async def test_options_match_transformers_and_are_in_the_cost(tiny, kind, options, refused):
    chat = user(image(1, (900, 300)), "or", image(2, (60, 50)), "Which?")
    async with Engine(tiny(kind)) as engine:
        output = await engine.generate(chat, greedy(4), mm_processor_kwargs=options)
        assert_matches(output, expected(tiny(kind), chat, options))
        assert output.usage.prompt_tokens != len((await engine.tokenize(chat)).token_ids)
        for given in (refused, {"patch_size": 1}, {"size": {"height": 10**5, "width": 10**5}}):
            with pytest.raises(InvalidRequestError, match=r"^mm_processor_kwargs"):
                await engine.tokenize(chat, mm_processor_kwargs=given)

        family = engine._inputs._model.family
        chosen = family.options(options, False)
        for size in ((2, 2), (3000, 24), (333, 777)):
            cost = family.image.cost(*size, chosen)
            tensors = family.image.process(Image.new("RGB", size), chosen).tensors
            assert cost.bytes >= sum(each.nbytes for each in tensors.values())
            assert cost.tokens == sum(tile.tokens for tile in family.image.split(tensors))


async def test_paddlex_gets_its_sizes_up_to_the_servers_own(tiny):
    own = {"max_pixels": 200_000}
    async with Engine(tiny("paddleocr_vl"), mm_processor_kwargs=own) as engine:

        async def sized(size, options):
            chat = user(image(1, size))
            output = await engine.generate(chat, greedy(1), mm_processor_kwargs=options)
            return output.usage.prompt_tokens, list(output.scaled_media.values())

        bounds = {"min_pixels": 112_896, "max_pixels": 1_003_520}
        sent = bounds | {"size": bounds}
        assert await sized((60, 50), sent) == await sized((60, 50), PIXELS)
        most, _ = await sized((800, 400), None)
        assert await sized((800, 400), sent) == (most, [(632, 316)])
        least, _ = await sized((60, 50), None)
        assert await sized((60, 50), {"min_pixels": 10**7}) == (least, [(60, 50)])
