"""Raw, preprocessed and embedded input give the same tokens, and bad input harms nobody else."""

import base64
import shutil

import msgspec
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load, load_file, save, save_file

from bench.harness.inputs import user
from engine import (
    Encoded,
    Engine,
    InvalidRequestError,
    Layout,
    MediaInputs,
    Placeholder,
    Preprocessed,
    RawPrompt,
    StartupError,
)
from engine._api.encoded import Grid, structure_of
from tests.engine.asking import greedy, image, logprobs, until_idle
from tests.engine.oracle import oracle
from tests.media.samples import make_audio, make_video

pytestmark = pytest.mark.anyio

TOWERS = "546facc617ce8734df0b559597bded86ac4926d19dbf936c4a4b267d8275921c"
VIDEO = {"type": "video", "video": make_video(30)}
PICTURES = [image(1, (400, 150)), image(2, (130, 500))]
PARTS = {
    "smolvlm": [*PICTURES, VIDEO],
    "qwen2_5_vl": [PICTURES[0], VIDEO, PICTURES[1]],
    "qwen3_vl": [VIDEO, *PICTURES],
    "gemma4-dense": [VIDEO, *PICTURES],
    "gemma4-e2b": [{"type": "audio", "audio": make_audio(seconds)} for seconds in (1, 2)],
    "llama4": PICTURES,
    "llava": PICTURES,
    "qwen2_audio": [{"type": "audio", "audio": make_audio(seconds)} for seconds in (1, 2)],
}


def embeds(source):
    return {"type": "image_embeds", "image_embeds": source}


def assert_same(output, expected):
    assert output.usage.prompt_tokens == expected.usage.prompt_tokens
    assert output.token_ids == expected.token_ids
    assert logprobs(output) == pytest.approx(logprobs(expected), abs=1e-4)


@pytest.mark.parametrize("kind", PARTS)
async def test_every_form_of_a_prompt_gives_the_same_tokens(checkpoint, kind, tmp_path):
    model, parts = checkpoint(kind), PARTS[kind]
    chat = user("Well?", *parts)
    async with Engine(shutil.copytree(model, tmp_path / "m"), encode_only=True) as encoder:
        assert encoder.check_health()
        encoded = [await encoder.encode(part) for part in parts]
        with pytest.raises(InvalidRequestError, match="only encodes"):
            await encoder.generate("Hi")
        await until_idle(encoder)
    files = [item.to_bytes() for item in encoded]
    assert torch.equal(load(files[0])["embeddings"], encoded[0].embeddings)
    text = oracle(model).processor.apply_chat_template(chat, add_generation_prompt=True)
    ids = oracle(model).tokenizer.encode(text)

    async with Engine(model, enable_prefix_caching=False) as engine:
        forms = (encoded, files, [base64.b64encode(file).decode() for file in files])
        outputs = [await engine.generate(user("Well?", *map(embeds, f)), greedy()) for f in forms]
        counted, given = await engine.tokenize(chat), await engine.preprocess(chat)
        assert engine.stats().encoder_tiles_total == 0
        outputs.append(await engine.generate(given, greedy()))
        tiles = engine.stats().encoder_tiles_total
        outputs += [await engine.generate(RawPrompt(c, parts), greedy()) for c in (text, ids)]
        expected = await engine.generate(chat, greedy())
        assert engine.stats().encoder_tiles_total == tiles
    for output in outputs:
        assert_same(output, expected)
    assert counted.token_ids == given.token_ids
    assert all(n >= len(e.embeddings) for n, e in zip(counted.media_tokens, encoded, strict=True))


async def test_a_processors_own_output_in_each_kind_of_range(checkpoint):
    model, chat = checkpoint("llama4"), user(*PICTURES, "Well?")
    inputs, tokenizer = oracle(model).inputs(chat), oracle(model).tokenizer
    ids, pixels = inputs["input_ids"][0], inputs["pixel_values"]
    start, end, patch = tokenizer.convert_tokens_to_ids(
        ["<|image_start|>", "<|image_end|>", "<|patch|>"]
    )
    ends = zip((ids == start).nonzero().tolist(), (ids == end).nonzero().tolist(), strict=True)
    whole = [Placeholder(a, b + 1 - a) for [a], [b] in ends]
    masked = [replace(p, is_embed=ids[p.offset :][: p.length] == patch) for p in whole]
    runs = [Placeholder(at, 144) for [at] in (ids == patch).nonzero()[::144].tolist()]
    tensors = {"pixel_values": pixels, "tiles": [int(p.is_embed.sum()) // 144 for p in masked]}
    layouts = {"pixel_values": Layout("flat", "tiles"), "tiles": Layout("batched")}
    async with Engine(model) as engine:
        expected = await engine.generate(chat, greedy())
        for ranges in (whole, masked, runs):
            given = Preprocessed(ids, {"image": MediaInputs(ranges, tensors, layouts)})
            output = await engine.generate(given, greedy())
            assert_same(output, expected)
            assert output.usage.cached_tokens > len(ids) - 17


async def test_a_callers_hash_never_makes_two_images_one(checkpoint):
    async with Engine(checkpoint("llava")) as engine:
        outputs = []
        for part in PICTURES:
            given = await engine.preprocess(user(part))
            pixels, ranges = (
                given.media["image"].tensors["pixel_values"],
                given.media["image"].placeholders,
            )
            inputs = MediaInputs(
                ranges, {"pixel_values": pixels}, {"pixel_values": Layout("batched")}, ["same"]
            )
            outputs.append(await engine.generate(replace(given, media={"image": inputs}), greedy()))
            assert_same(await engine.generate(user(part | {"uuid": "same"}), greedy()), outputs[-1])
    assert logprobs(outputs[0]) != pytest.approx(logprobs(outputs[1]), abs=1e-2)


async def test_each_violation_is_named_and_harms_no_other_request(checkpoint):
    async with Engine(checkpoint("qwen3_vl")) as engine:
        good = await engine.preprocess(user(*PICTURES))
        inputs = good.media["image"]
        (a, b), pixels = inputs.placeholders, inputs.tensors["pixel_values"]

        def changed(**fields):
            return replace(good, media={"image": replace(inputs, **fields)})

        def with_tensor(name, value, kind=None):
            layouts = dict(inputs.layouts) | ({name: Layout(kind)} if kind else {})
            return changed(tensors=dict(inputs.tensors) | {name: value}, layouts=layouts)

        holed = [at != 1 for at in range(a.length + 1)]
        cases = [
            (replace(good, token_ids=[*good.token_ids, 10**6]), "token_ids"),
            (replace(good, token_ids=[-1]), "token_ids"),
            (replace(good, token_ids=[]), "token_ids"),
            (replace(good, token_ids=[1] * 5000), "context"),
            (replace(good, media={"audio": inputs}), "does not take audio"),
            (replace(good, media={"image": {}}), "MediaInputs"),
            (changed(placeholders=[a, replace(b, length=5000)]), "reaches past"),
            (changed(placeholders=[a, replace(b, offset=-1)]), "offset"),
            (changed(placeholders=[a, a]), "apart"),
            (changed(placeholders=[b, a]), "in order"),
            (changed(placeholders=[a]), "places for"),
            (changed(placeholders=[a, replace(b, length=b.length - 1)]), "places for"),
            (changed(placeholders=[replace(a, is_embed=[True]), b]), "is_embed"),
            (changed(placeholders=[Placeholder(a.offset, a.length + 1, holed), b]), "adjacent"),
            (changed(hashes=["one"]), "do not agree"),
            (changed(layouts={}), "a layout"),
            (with_tensor("pixel_values", pixels[1:]), "sum to"),
            (with_tensor("pixel_values", pixels[:, 1:]), "shape"),
            (with_tensor("pixel_values", pixels / 0), "finite"),
            (with_tensor("pixel_values", pixels.double() * 1e300), "finite"),
            (with_tensor("pixel_values", "pixels"), "dense tensor"),
            (with_tensor("image_grid_thw", inputs.tensors["image_grid_thw"] + 1), "does not fit"),
            (with_tensor("image_grid_thw", torch.ones(3, 3), "batched"), "do not agree"),
            (with_tensor("extra", torch.ones(10**6), "batched"), "256 media items"),
            (with_tensor("extra", torch.ones(3), "shared"), "and not extra"),
            (with_tensor("extra", torch.ones(2), "guess"), "batched, flat or shared"),
        ]
        async with engine.stream(good, greedy(400)) as other:
            for given, words in cases:
                with pytest.raises(InvalidRequestError, match=words):
                    await engine.generate(given, greedy())
            assert (await other.read_all()).finish_reason == "length"
        await until_idle(engine)


async def test_bad_embeddings_are_refused(checkpoint, tiny_vlm, tmp_path):
    tuned = shutil.copytree(tiny_vlm, tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.vision_model.post_layernorm.bias"] += 1
    save_file(weights, tuned / "other")
    (tuned / "other").replace(tuned / "model.safetensors")
    async with Engine(tuned, encode_only=True) as encoder:
        foreign = await encoder.encode(PICTURES[0]["image"])
    async with Engine(tiny_vlm) as engine:
        good = await engine.encode(PICTURES[0])
        rows, structure = good.embeddings, structure_of(good)
        late = [(1, Grid(1, 1, 1 << 24))] * len(rows)
        for source, words in [
            (foreign, "another model"),
            (None, "what `encode` gave"),
            ("not base64", "what `encode` gave"),
            (save({"embeddings": rows}), "what `encode` gave"),
            (good.to_bytes()[:-1], "damaged"),
            (Encoded(rows[1:], good.metadata).to_bytes(), "of shape"),
            (Encoded(rows.long(), good.metadata), "finite floats"),
            (Encoded(rows * 0 + 3e38, good.metadata), "up to 1e"),
            (Encoded(rows, replace(structure, tiles=late).dump()), "too long a time"),
            (Encoded(rows / 0, good.metadata), "finite floats"),
            (Encoded(rows, replace(structure, text="<image>").dump()), "places for"),
            (Encoded(rows, replace(structure, tiles=[]).dump()), "do not fit"),
        ]:
            with pytest.raises(InvalidRequestError, match=words):
                await engine.generate(user(embeds(source)), greedy())
        await until_idle(engine)


async def test_a_stored_file_of_the_first_format_is_accepted(tiny_vlm, tmp_path):
    """Users keep these files, so neither the header nor a model's fingerprint may change."""
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    weights = load_file(tiny_vlm / "model.safetensors")
    save_file(
        {k: torch.full_like(w, 0.5) for k, w in weights.items()}, folder / "model.safetensors"
    )
    header = {"modality": "image", "towers": TOWERS, "text": "<image>" * 2, "tiles": [[2, None]]}
    metadata = {"foveal.encoded.v1": msgspec.json.encode(header).decode()}
    data = save({"embeddings": torch.ones(2, 48)}, metadata)
    assert Encoded.from_bytes(data).to_bytes() == data
    async with Engine(folder) as engine:
        assert structure_of(await engine.encode(PICTURES[0])).towers == TOWERS
        assert (await engine.generate(user(embeds(data)), greedy())).finish_reason == "length"


async def test_a_text_model_cannot_be_an_encoder(tiny_llm):
    with pytest.raises(StartupError, match="no tower"):
        async with Engine(tiny_llm, encode_only=True):
            pass


async def test_raw_prompts(tiny_vlm):
    async with Engine(tiny_vlm) as engine:
        assert len((await engine.tokenize(RawPrompt("<|im_start|>a"))).token_ids) == 2
        for given, words in [
            (RawPrompt(""), "empty"),
            (RawPrompt([]), "prompt"),
            (RawPrompt([10**6]), "prompt"),
            (RawPrompt("x" * 10**6), "context"),
            (RawPrompt("no place", PICTURES), "placeholders must be"),
            (RawPrompt([1, 2], PICTURES[:1]), "placeholders must be"),
            (RawPrompt("<image>", [{"type": "smell"}]), r"media\[0\]"),
        ]:
            with pytest.raises(InvalidRequestError, match=words):
                await engine.generate(given, greedy())
