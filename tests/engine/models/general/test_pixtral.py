"""Pixtral 12B and Mistral 3, from messages and from tensors."""

import pytest
import torch

from bench.harness.inputs import user
from engine import Engine, InvalidRequestError
from tests.engine.asking import assert_matches, batched, greedy, image
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.mark.parametrize("kind", ["pixtral", "mistral3"])
async def test_messages_and_tensors_give_one_reply_from_one_encoding(checkpoint, kind):
    chat, model = user(image(1, (400, 130)), "and", image(2, (70, 150)), "Which?"), checkpoint(kind)
    expected, theirs = oracle(model).greedy(chat, 8), oracle(model).inputs(chat)
    tensors = {name: theirs[name] for name in ("pixel_values", "image_sizes")}
    async with Engine(model, enable_prefix_caching=False) as engine:
        ours = await engine.preprocess(chat)
        assert all(ours.media["image"].tensors[name].equal(t) for name, t in tensors.items())
        for prompt in (chat, ours, batched(expected[0], **tensors)):
            assert_matches(await engine.generate(prompt, greedy()), expected)
        assert engine.stats().encoder_tiles_total == 2


async def test_tensors_that_the_tower_could_not_take_are_refused(checkpoint):
    good = {"pixel_values": torch.zeros(1, 3, 28, 56), "image_sizes": [[28, 56]]}
    faults = [
        ({"image_sizes": [[56, 28]]}, "height then width"),
        ({"image_sizes": [[28, 42]]}, "multiples of 28"),
        ({"image_sizes": [[-28, -56]]}, "multiples of 28"),
        ({"image_sizes": [[28.0, 56.0]]}, "multiples of 28"),
        ({"image_sizes": [[[28, 56], [28, 56]]]}, "a height and a width"),
        ({"image_sizes": None}, "image_sizes is missing"),
        ({"image_sizes": [[28, 28]]}, "2 places for the media's 1"),
        ({"pixel_values": torch.zeros(1, 4, 28, 56)}, "of shape"),
        ({"pixel_values": torch.zeros(1, 2, 3, 28, 56)}, "of shape"),
        ({"pixel_values": torch.zeros(1, 3, 28, 196), "image_sizes": [[28, 196]]}, "168 pixels"),
        ({"input_ids": [[1 << 40]]}, "not input_ids"),
    ]
    async with Engine(checkpoint("mistral3")) as engine:
        ids = [engine.info.placeholder_token_ids["image"]] * 2
        for change, message in faults:
            tensors = {name: t for name, t in (good | change).items() if t is not None}
            with pytest.raises(InvalidRequestError, match=message):
                await engine.generate(batched(ids, **tensors), greedy())
        assert (await engine.generate(batched(ids, **good), greedy())).token_ids
