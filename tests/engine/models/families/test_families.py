"""Each family against `transformers`, on tiny random checkpoints."""

import json
import random
import re
import shutil
from itertools import product

import numpy as np
import pytest
import transformers
from packaging.version import Version
from PIL import Image
from safetensors.torch import save_file

import media
from bench.harness.inputs import user
from engine import Engine, InvalidRequestError
from engine._models.towers import slices
from tests.engine.asking import assert_matches, greedy, image, logprobs, together
from tests.engine.oracle import oracle
from tests.media.samples import data_uri, make_audio, make_video

pytestmark = pytest.mark.anyio

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
LATER_QWENS = ["qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def sound(seed, seconds):
    samples = np.random.default_rng(seed).normal(0, 0.1, int(16000 * seconds)).astype(np.float32)
    return {"type": "audio", "audio": (samples * np.sin(np.arange(len(samples)) / 900), 16000)}


def two_items(kind):
    if kind == "qwen2_audio":
        return sound(1, 1.23), sound(2, 3.5), sound(3, 1.23)
    return image(1, (400, 150)), image(2, (130, 500)), image(3, (400, 150))


async def check(model, chats, expected, **options):
    """Whole, from the caches, in small chunks, and in a mixed batch."""
    async with Engine(model) as engine:
        outputs = [await engine.generate(chat, greedy(), **options) for chat in chats * 2]
    assert all(output.usage.cached_tokens for output in outputs[len(chats) :])
    async with Engine(model, max_num_batched_tokens=13, enable_prefix_caching=False) as engine:
        outputs += [await engine.generate(chat, greedy(), **options) for chat in chats]
    async with Engine(model, max_num_batched_tokens=100) as engine:
        outputs += await together(engine, chats, greedy(), **options)
    for output, wanted in zip(outputs, expected * 4, strict=True):
        assert_matches(output, wanted)
    return outputs


@pytest.mark.parametrize("kind", [*QWENS, *LATER_QWENS, "llama4", "llava", "qwen2_audio"])
async def test_two_items_in_both_orders(checkpoint, kind):
    model, (a, b, like_a) = checkpoint(kind), two_items(kind)
    chats = [user(x, "and", y, "Which?") for x, y in ((a, b), (b, a), (like_a, b))]
    chats.append(user("No media here, only a longer piece of text."))
    outputs = await check(model, chats, [oracle(model).greedy(chat, 8) for chat in chats])
    for other in outputs[1:3]:
        assert logprobs(other) != pytest.approx(logprobs(outputs[0]), abs=1e-2)


@pytest.mark.parametrize(("kind", "frames"), [*product(QWENS, [4, 13]), *product(LATER_QWENS, [5])])
async def test_video_between_images(checkpoint, kind, frames):
    if frames == 13 and kind != "qwen3_vl" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older transformers rounds a pair's time down, and ignores it after the clip")
    model, chats, expected = checkpoint(kind), [], []
    for size in ((160, 96), (96, 160)):
        data = make_video(20, size=size)
        header = media.probe_video(data)
        indices = media.sample_indices(header, num_frames=frames)
        metadata = {"total_num_frames": 20, "fps": 10, "frames_indices": indices}
        chats.append(user(image(1), {"type": "video", "video": data}, "and", image(2), "What?"))
        given = {"videos": [media.decode_video(data, header, indices).frames]}
        given |= {"video_metadata": [metadata], "do_sample_frames": False}
        expected.append(oracle(model).greedy(chats[-1], 8, **given))
    outputs = await check(model, chats, expected, media_io_kwargs={"num_frames": frames})
    assert logprobs(outputs[0]) != pytest.approx(logprobs(outputs[1]), abs=1e-2)


@pytest.mark.parametrize("kind", QWENS)
async def test_a_clip_is_sampled_twice_a_second_and_may_be_one_frame(checkpoint, kind):
    async with Engine(checkpoint(kind)) as engine:
        for frames, pairs in ((40, 4), (3, 1 + (kind == "qwen3_vl")), (1, 1)):
            given = await engine.preprocess(user({"type": "video", "video": make_video(frames)}))
            assert given.media["video"].tensors["video_grid_thw"][0, 0] == pairs
            await engine.generate(given, greedy(1))


async def test_the_same_frames_at_another_speed_are_not_taken_for_the_same_prefix(checkpoint):
    frames = [image(seed)["image"] for seed in range(4)]
    async with Engine(checkpoint("qwen2_5_vl")) as engine:
        slow, fast = [
            await engine.generate(user({"type": "video", "video": frames, "fps": fps}), greedy())
            for fps in (0.2, 2)
        ]
        assert engine.stats().encoder_tiles_total == 2
    assert logprobs(slow) != pytest.approx(logprobs(fast), abs=1e-2)


async def test_256_videos_at_once_each_get_the_answer_they_get_alone(checkpoint):
    rng = random.Random(0)
    clips = [make_video(12 + n, size=(64 + 32 * (n % 3), 64)) for n in range(16)]
    requests = [
        (
            user({"type": "video_url", "video_url": data_uri(rng.choice(clips))}, f"{n}?"),
            greedy(6, temperature=rng.choice([0, 1]), seed=n, top_k=rng.choice([0, 5])),
            {
                "media_io_kwargs": rng.choice([None, {"fps": 3}, {"num_frames": 2 + n % 5}]),
                "mm_processor_kwargs": rng.choice([None, {"max_pixels": 9000}]),
            },
        )
        for n in range(256)
    ]
    chats, params, options = map(list, zip(*requests, strict=True))
    async with Engine(checkpoint("qwen3_vl"), enable_prefix_caching=False) as engine:
        alone = [await engine.generate(chat, each, **given) for chat, each, given in requests]
    async with Engine(checkpoint("qwen3_vl")) as engine:
        crowd = await together(engine, chats, params, options)
    assert [output.token_ids for output in crowd] == [output.token_ids for output in alone]
    assert len({output.usage.prompt_tokens for output in alone}) > 10


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 6000}}),
        ("llama4", {"max_patches": 2}),
    ],
)
async def test_options_and_odd_shapes(checkpoint, kind, options):
    model = checkpoint(kind)
    chat = user(image(1, (700, 400)), image(2, (1, 1)), image(3, (200, 1)))
    async with Engine(model) as engine:
        output = await engine.generate(chat, greedy(), mm_processor_kwargs=options)
        assert output.usage.prompt_tokens < len((await engine.tokenize(chat)).token_ids)
    assert_matches(output, oracle(model).greedy(chat, 8, **options))


@pytest.mark.parametrize(
    ("kind", "part", "words"),
    [
        ("qwen3_vl", {"type": "video", "video": [image(1, (300, 1))["image"]]}, "200 times"),
        ("llava", {"type": "video", "video": b""}, "does not take video"),
        ("qwen2_audio", image(1), "does not take image"),
        ("qwen2_audio", sound(1, 4.5), "4 s at a time"),
        ("qwen2_audio", sound(1, 0.01), "too short"),
        ("qwen2_audio", {"type": "audio", "audio": np.zeros(9)}, "a pair of"),
    ],
)
async def test_what_a_model_cannot_take_is_refused(checkpoint, kind, part, words):
    async with Engine(checkpoint(kind)) as engine:
        with pytest.raises(InvalidRequestError, match=words) as caught:
            await engine.generate(user(part), greedy())
    assert caught.value.param == "messages[0].content[0]"


@pytest.mark.parametrize("kind", ["qwen3_vl", "llava"])
async def test_a_thin_image_is_padded(checkpoint, kind):
    page = Image.new("RGB", (1093, 6 if kind == "qwen3_vl" else 5), "white")
    page.paste(image(1, (1093, 5))["image"])
    expected = oracle(checkpoint(kind)).greedy(user({"type": "image", "image": page}), 8)
    async with Engine(checkpoint(kind)) as engine:
        assert_matches(await engine.generate(user(image(1, (1093, 5))), greedy()), expected)
        for size in ((300, 1), (1, 401), (250_000, 1)):
            await engine.generate(user({"type": "image", "image": Image.new("L", size)}), greedy(1))


async def test_a_template_that_is_particular_about_roles(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}"
        "{% elif m.role != 'user' %}{{ m.content[0].text }}{% else %}{% for p in m.content %}"
        "{{ '<image>' if 'image' in p else p.text }}{% endfor %}{% endif %};{% endfor %}"
    )
    chat = [user("a", image(1), "b")[0] | {"role": "system"}, *user("c")]
    async with Engine(folder) as engine:
        text = oracle(checkpoint("llava")).tokenizer.decode((await engine.tokenize(chat)).token_ids)
    assert text == f"system:ab;user:{'<image>' * 576};user:c;"


async def test_options_in_a_part_are_honoured_or_refused(tiny_vlm):
    clip = {"type": "video", "video": make_video(30)}
    async with Engine(tiny_vlm) as engine:
        own = await engine.tokenize(user(clip | {"fps": 2}))
        assert own == await engine.tokenize(user(clip), media_io_kwargs={"fps": 2})
        assert own != await engine.tokenize(user(clip))
        with pytest.raises(InvalidRequestError, match=r"content\[0\]\.nframes"):
            await engine.tokenize(user(clip | {"nframes": 2}))
        decodes = engine.stats().media_decodes_total
        await engine.tokenize(user(clip), cache_salt="a")
        assert engine.stats().media_decodes_total == decodes + 1


async def test_audio_from_each_kind_of_part(checkpoint):
    model, data = checkpoint("qwen2_audio"), make_audio(1.5, rate=44100, layout="stereo")
    samples, uri = media.decode_audio(data, 16000).samples, data_uri(data, "audio/wav")
    expected = oracle(model).greedy(user({"type": "audio", "audio": (samples, 16000)}, "What?"), 8)
    async with Engine(model) as engine:
        for part in (
            {"type": "audio_url", "audio_url": {"url": uri}},
            {"type": "input_audio", "input_audio": {"data": uri.split(",")[1], "format": "wav"}},
            {"type": "input_audio", "input_audio": {"data": uri, "format": "wav"}},
            {"type": "audio", "audio": media.Audio(samples, 16000)},
        ):
            assert_matches(await engine.generate(user(part, "What?"), greedy()), expected)


async def test_a_large_image_pauses_inside_its_layers(checkpoint, monkeypatch):
    model, chat, pauses = checkpoint("qwen3_vl"), user(image(1, (256, 256))), []
    for between in (10**9, 1):
        monkeypatch.setattr(slices, "_FLOPS_BETWEEN_PAUSES", between)
        monkeypatch.setattr(slices, "pause", lambda _: pauses.append(slices._FLOPS_BETWEEN_PAUSES))
        async with Engine(model) as engine:
            assert_matches(await engine.generate(chat, greedy()), oracle(model).greedy(chat, 8))
    # The patches' embedding and three blocks of five products over 256 patches, and three mergers
    # of two over 64.
    assert (pauses.count(10**9), pauses.count(1)) == (16 + 6, 16 * 6 + 6 * 2)


# From the names of the modules to those in the published files.
_OLD_QWEN = [(r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual.")]
_NESTED = [(r"^model\.language_model\.", "language_model.model."), (r"^model\.", "")]
_NESTED.append((r"^lm_head", "language_model.lm_head"))
PUBLISHED = {
    "qwen2_vl": _OLD_QWEN,
    "qwen2_5_vl": _OLD_QWEN,
    "qwen3_vl": [],
    "llama4": [],
    "llava": [*_NESTED, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")],
    "qwen2_audio": _NESTED,
}


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("kind", PUBLISHED)
async def test_both_layouts_of_names_and_config_load(checkpoint, tmp_path, kind, published):
    model = checkpoint(kind)
    assert len(list(model.glob("*.safetensors"))) > 1 or kind == "qwen2_audio"
    folder = shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    weights = {name: t.clone() for name, t in oracle(model).model.state_dict().items()}
    if kind == "qwen2_vl":  # tied
        del weights["lm_head.weight"]
    for pattern, replacement in PUBLISHED[kind] if published else ():
        weights = {re.sub(pattern, replacement, name): t for name, t in weights.items()}
    save_file(weights, folder / "model.safetensors")
    if published and PUBLISHED[kind] is _OLD_QWEN:  # their configs are flat
        config = json.loads((folder / "config.json").read_text())
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        old = {"rope_theta": rope["rope_theta"], "use_sliding_window": False}
        old |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
        del text["layer_types"]
        (folder / "config.json").write_text(json.dumps(text | config | old))
    chat = user(two_items(kind)[0], "What?")
    async with Engine(folder) as engine:
        assert_matches(await engine.generate(chat, greedy()), oracle(model).greedy(chat, 8))


async def test_the_engines_max_pixels_is_a_ceiling_for_qwen3_vls_video_too(checkpoint):
    clip = {"type": "video", "video": [image(n, (640, 640))["image"] for n in range(4)]}
    async with Engine(checkpoint("qwen3_vl"), mm_processor_kwargs={"max_pixels": 16384}) as engine:

        async def prompt_tokens(options):
            output = await engine.generate(user(clip), greedy(1), mm_processor_kwargs=options)
            return output.usage.prompt_tokens

        usual = await prompt_tokens(None)
        assert await prompt_tokens({"size": {"longest_edge": 10**6}}) == usual
        assert (
            await prompt_tokens({"size": {"shortest_edge": 10**6, "longest_edge": 10**6}}) == usual
        )
        assert await prompt_tokens({"size": {"longest_edge": 4096}}) < usual
