"""Gemma 4's towers and preprocessing, which need no decoder."""

import numpy as np
import pytest
import torch

import media
from bench.harness.inputs import user
from engine import Engine, InvalidRequestError
from engine._models.step import Tile
from engine._models.towers import slices
from tests.engine.asking import image
from tests.engine.models.families.test_families import sound
from tests.engine.oracle import oracle
from tests.media.samples import make_video

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("gemma4-e2b")


@pytest.fixture(scope="module")
async def engine(model):
    async with Engine(model, encode_only=True) as engine:
        yield engine


@pytest.fixture
def family(engine):
    return engine._inputs._model.family


@torch.inference_mode()
def seen(model, part, **options):
    inputs = oracle(model).inputs(user(part), **options)
    tensors = inputs["pixel_values"], inputs["image_position_ids"]
    return oracle(model).model.model.get_image_features(*tensors).pooler_output[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [(400, 150), (2, 2), (3000, 2), (5, 700)])
async def test_an_image_of_any_shape(engine, model, size):
    part = image(1, size)
    assert_close((await engine.encode(part)).embeddings, seen(model, part))


async def test_the_budget_of_tokens(engine, model):
    low = await engine.encode(image(1, detail="low"), mm_processor_kwargs={"max_soft_tokens": 560})
    assert_close(low.embeddings, seen(model, image(1), max_soft_tokens=70))
    high = await engine.encode(image(1), mm_processor_kwargs={"max_soft_tokens": 280})
    assert_close(high.embeddings, seen(model, image(1), max_soft_tokens=280))
    with pytest.raises(InvalidRequestError, match="max_soft_tokens"):
        await engine.encode(image(1), mm_processor_kwargs={"max_soft_tokens": 100})


@pytest.mark.parametrize("seconds", [0.0101, 0.3, 4, 4.09])
async def test_all_of_the_audio_is_heard(engine, model, seconds):
    part = sound(1, seconds)
    inputs = oracle(model).inputs(user(part))
    with torch.inference_mode():
        heard = oracle(model).model.model.get_audio_features(
            inputs["input_features"], inputs["input_features_mask"]
        )
    assert_close((await engine.encode(part)).embeddings, heard.pooler_output[heard.attention_mask])


@pytest.mark.parametrize(("seconds", "words"), [(4.2, "4 s at a time"), (0.01, "too short")])
async def test_audio_that_the_model_cannot_take_is_refused(engine, seconds, words):
    with pytest.raises(InvalidRequestError, match=words):
        await engine.encode(sound(1, seconds))


def test_the_published_limit_allows_for_a_codecs_padding(family, monkeypatch):
    monkeypatch.setattr(family.audio, "_max_seconds", 30)  # where the processor would cut
    assert len(family.audio.process(np.zeros(481_000, np.float32)).tensors["input_features"]) > 3000
    with pytest.raises(media.MediaError, match="30 s at a time"):
        family.audio.process(np.zeros(482_000, np.float32))


@pytest.mark.parametrize(("frames", "used"), [(1, [0]), (3, [0, 1, 2]), (30, [0, 7, 15, 22])])
def test_a_clip_has_the_checkpoints_number_of_frames_or_all(family, frames, used):
    assert family.video.default_frames(media.probe_video(make_video(frames))) == used


def test_images_and_audio_may_share_a_batch(family):
    options = family.options({}, low_detail=True)
    a, b = (family.image.process(image(n, (90, 50 * n))["image"], options) for n in (1, 2))
    heard = family.audio.process(sound(1, 0.5)["audio"][0])
    items = [("image", a), ("image", b), ("audio", heard), ("audio", heard), ("image", a)]
    tiles = [family.processors[modality].split(item.tensors)[0] for modality, item in items]

    def encoded(*tiles: Tile):
        return family.encoder.encode(
            *family.encoder.prepare([tile.tensors for tile in tiles], torch.float32)
        )

    alone = [encoded(tile) for tile in tiles]
    assert list(map(len, alone)) == [tile.tokens for tile in tiles]
    assert_close(encoded(*tiles), torch.cat(alone))


@pytest.mark.parametrize("part", [image(7, detail="low"), sound(7, 1)])
async def test_a_tower_pauses_before_each_product(engine, monkeypatch, part):
    pauses = []
    monkeypatch.setattr(slices, "pause", pauses.append)
    await engine.encode(part)
    assert len(pauses) > 2 * 7


def test_the_processors_padded_tensors_give_the_same_tiles(family, model):
    photo, heard = image(1, (400, 150)), sound(1, 0.77)
    theirs = oracle(model).inputs(user(photo, heard))
    for modality, ours in (
        ("image", family.image.process(photo["image"], family.options({}, False)).tensors),
        ("audio", family.audio.process(heard["audio"][0]).tensors),
    ):
        padded = {name: theirs[name] for name in family.exported(modality, ours)}
        [given], [own] = (family.processors[modality].split(tensors) for tensors in (padded, ours))
        assert given.tokens == own.tokens
        assert_close(given.tensors, own.tensors)


def patches(rows, columns, shift=0):
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) + shift
    return {"pixel_values": torch.zeros(len(places), 768), "image_position_ids": places}


def features(*mask):
    return {"input_features": torch.zeros(len(mask), 16), "input_features_mask": torch.tensor(mask)}


@pytest.mark.parametrize(
    "tensors",
    [
        patches(3, 4),
        patches(6, 6, shift=3),
        patches(3, 3, shift=-9),
        patches(3, 3, shift=2**40),
        patches(3, 3, shift=0.5),
        patches(3, 3 * 1121),
        patches(3, 3) | {"pixel_values": torch.zeros(8, 768)},
        patches(3, 3) | {"image_position_ids": torch.full((9, 2), -1)},
        {"pixel_values": torch.zeros(9, 768)},
        features(0, 0),
        features(0, 1),
        features(*[1] * 500),
        features(1, 1) | {"input_features_mask": torch.ones(2, 2)},
    ],
)
def test_tensors_that_a_tower_could_not_take_are_refused(family, tensors):
    with pytest.raises(ValueError, match=r"image_position_ids|one audio clip"):
        (family.image if "pixel_values" in tensors else family.audio).split(tensors)
