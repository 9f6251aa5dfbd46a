import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import media
from bench.harness.inputs import draw_image, user
from engine import Engine, Settings
from engine._models.families.smolvlm import SMOLVLM
from tests.engine.asking import assert_matches, greedy, image, logprobs
from tests.engine.oracle import oracle
from tests.media.samples import data_uri, make_video

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def family(tiny_vlm):
    return SMOLVLM.build(tiny_vlm, Settings())


@given(st.integers(1, 1200), st.integers(1, 1200), st.integers(2, 288), st.booleans())
@example(1, 1, 192, False)
@example(1093, 5, 50, False)
@example(999, 1000, 95, False)
def test_the_cost_from_the_header_is_exact(family, width, height, longest, low):
    options = family.options({"size": {"longest_edge": longest}}, low)
    processed = family.image.process(Image.new("RGB", (width, height)), options)
    cost = family.image.cost(width, height, options)
    assert cost.bytes == processed.tensors["pixel_values"].nbytes
    assert cost.tokens == processed.text.count("<image>")


async def test_any_number_of_images_in_any_order_and_shape(tiny_vlm):
    wide, tall = image(1, (257, 27)), image(2, (60, 100))
    thin = [image(3, size) for size in ((1, 1), (300, 1), (1093, 5), (1, 300))]
    chats = [
        user(wide, tall, "Which?"),
        user(tall, wide, "Which?"),
        user("Twins:", image(4), image(5)),
        user(*thin),
        [{"role": role, "content": [tall]} for role in ("system", "tool", "assistant", "user")],
    ]
    async with Engine(tiny_vlm) as engine:
        outputs = [await engine.generate(chat, greedy()) for chat in chats]
    for chat, output in zip(chats, outputs, strict=True):
        assert_matches(output, oracle(tiny_vlm).greedy(chat, 8))
    assert logprobs(outputs[0]) != pytest.approx(logprobs(outputs[1]), abs=1e-2)


@pytest.mark.parametrize(
    ("sampling", "indices"),
    [(None, [0, 14, 29]), ({"video": {"num_frames": 2}}, None), ({"fps": 2}, None)],
)
async def test_video_matches_transformers(tiny_vlm, sampling, indices):
    data = make_video(30)
    header = media.probe_video(data)
    indices = indices or media.sample_indices(header, **sampling.get("video", sampling))
    frames = media.decode_video(data, header, indices).frames
    metadata = {"total_num_frames": 30, "fps": 10, "duration": 3.0, "frames_indices": indices}
    expected = oracle(tiny_vlm).greedy(
        user({"type": "video"}, "\nWhat?"),
        8,
        videos=[[frames]],
        video_metadata=[[metadata]],
        do_sample_frames=False,
    )
    part = {"type": "video_url", "video_url": {"url": data_uri(data, "video/mp4")}}
    async with Engine(tiny_vlm) as engine:
        output = await engine.generate(user(part, "\nWhat?"), greedy(), media_io_kwargs=sampling)
    assert_matches(output, expected)


async def test_the_prompt_carries_true_timestamps(tiny_vlm):
    frames = np.stack([draw_image(seed, 64, 48) for seed in range(3)])
    video = media.Video(frames, (0.0, 1.5, 75.2), (0, 1, 2), 0.04, 76.0, 3)
    async with Engine(tiny_vlm) as engine:
        given = await engine.preprocess(user({"type": "video", "video": video}))
        listed = await engine.preprocess(user({"type": "video", "video": list(frames), "fps": 0.5}))
    decode = oracle(tiny_vlm).tokenizer.decode
    assert all(f"from {at}:" in decode(given.token_ids) for at in ("00:00", "00:01", "01:15"))
    assert all(f"from {at}:" in decode(listed.token_ids) for at in ("00:00", "00:02", "00:04"))
