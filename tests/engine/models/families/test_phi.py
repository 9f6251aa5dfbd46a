"""Phi-3-V and Phi-4 multimodal, from messages and from tensors."""

import json
import random
import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Phi4MultimodalImageProcessor

from bench.harness.inputs import user
from engine import Engine, InvalidRequestError, RawPrompt, Settings, StartupError
from engine._models import hub
from engine._models.families.phi4_multimodal import PHI4_ORIGINAL
from tests.engine.asking import assert_matches, batched, greedy, image, logprobs, together
from tests.engine.models.families.phi3_v_oracle import Phi3VOracle, preprocessed
from tests.engine.oracle import Oracle

pytestmark = pytest.mark.anyio

WIDE, TALL = image(1, (600, 130)), image(2, (470, 555))
IMAGES = [WIDE["image"], TALL["image"]]
CHAT = user(WIDE, "and", TALL, "Which?")
TAGGED = "<|user|>\n<|image_1|>\nand\n<|image_2|>\nWhich?<|end|>\n<|assistant|>\n"


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def changed(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


async def test_phi3_v_from_messages_tags_and_tensors(checkpoint):
    theirs = Phi3VOracle(checkpoint("phi3_v"))
    expected = theirs.greedy(TAGGED, IMAGES, 4)
    assert len(expected[0]) > 1024  # so its rope is the long one, and for the others the short
    pixels, sizes = zip(*(preprocessed(each, 4) for each in IMAGES), strict=True)
    async with Engine(checkpoint("phi3_v"), enable_prefix_caching=False) as engine:
        assert engine.info.model_type == "phi3_v"
        ours = await engine.preprocess(CHAT)
        assert list(ours.token_ids) == expected[0]
        for prompt in (CHAT, RawPrompt(TAGGED, [WIDE, TALL]), ours):
            assert_matches(await engine.generate(prompt, greedy(4)), expected)
        assert engine.stats().encoder_tiles_total == 2
        given = batched(expected[0], pixel_values=torch.stack(pixels), image_sizes=sizes)
        assert_matches(await engine.generate(given, greedy(4)), expected)

        chats = [user(TALL | {"detail": "low"}, "What?"), user("Is <|image_1|> a tag?")]
        low, text = await together(engine, chats, greedy(4))
        prompt = "<|user|>\n<|image_1|>\nWhat?<|end|>\n<|assistant|>\n"
        assert_matches(low, theirs.greedy(prompt, IMAGES[1:], 4, crops=1))
        assert text.usage.prompt_tokens < 50
        with pytest.raises(InvalidRequestError, match="placeholders must be"):
            await engine.generate(RawPrompt("<|image_2|><|image_1|>", [WIDE, TALL]))
        with pytest.raises(InvalidRequestError, match="num_crops"):
            await engine.generate(CHAT, mm_processor_kwargs={"num_crops": 999})


@pytest.mark.parametrize("both", [False, True])
async def test_phi3_v_may_store_its_table_with_the_tower(checkpoint, tmp_path, both):
    def moved(weights):
        table = (weights.get if both else weights.pop)("model.embed_tokens.weight")
        return weights | {"model.vision_embed_tokens.wte.weight": table.clone()}

    expected = Phi3VOracle(checkpoint("phi3_v")).greedy("Hi", [], 4)
    async with Engine(changed(checkpoint("phi3_v"), tmp_path / "m", moved)) as engine:
        assert_matches(await engine.generate(RawPrompt("Hi"), greedy(4)), expected)


@pytest.fixture(scope="module")
def phi4(checkpoint):
    """`transformers`' tensors and reply. Its LoRA is added to the outputs, as `peft` does it."""
    folder = checkpoint("phi4_multimodal")
    theirs, lora = Oracle(folder), load_file(folder / "vision-lora/adapter_model.safetensors")
    settings = json.loads((folder / "vision-lora/adapter_config.json").read_text())
    without = theirs.greedy(CHAT, 4)
    for name in [name for name in lora if "lora_A" in name]:
        down, up = lora[name].float(), lora[name.replace("_A", "_B")].float()
        delta = (up @ down).T * settings["lora_alpha"] / settings["r"]
        module = theirs.model.get_submodule(name.removesuffix(".lora_A.weight"))
        module.register_forward_hook(lambda _, x, y, delta=delta: y + x[0] @ delta)
    expected = theirs.greedy(CHAT, 4)
    assert expected[2] != pytest.approx(without[2], abs=0.01)
    return theirs.inputs(CHAT), expected, without


@pytest.mark.parametrize("kind", ["phi4mm", "phi4_multimodal"])
async def test_phi4_has_its_vision_lora_from_messages_and_tensors(checkpoint, phi4, kind):
    inputs, expected, _ = phi4
    tensors = {name: tensor for name, tensor in inputs.items() if name.startswith("image")}
    as_smg = {"pixel_values": tensors["image_pixel_values"], "image_sizes": tensors["image_sizes"]}
    as_smg["pixel_attention_mask"] = tensors["image_attention_mask"].long()
    async with Engine(checkpoint(kind)) as engine:
        assert engine.info.model_type == kind
        ours, ids = await engine.preprocess(CHAT), expected[0]
        assert list(ours.token_ids) == ids
        for prompt in (CHAT, ours, batched(ids, **tensors), batched(ids, **as_smg)):
            assert_matches(await engine.generate(prompt, greedy(4)), expected)
        assert engine.stats().encoder_tiles_total == 2
        with pytest.raises(InvalidRequestError, match="only for prompts with an image"):
            await engine.generate(user("Hi"), greedy())


async def test_phi4_without_a_lora_says_so_and_takes_an_encoders_work(
    checkpoint, phi4, tmp_path, caplog
):
    async with Engine(checkpoint("phi4mm"), encode_only=True) as engine:
        a, b = [await engine.encode(each) for each in (WIDE, TALL)]
    a, b = ({"type": "image_embeds", "image_embeds": each} for each in (a, b))
    ignore = shutil.ignore_patterns("vision-lora")
    async with Engine(
        shutil.copytree(checkpoint("phi4_multimodal"), tmp_path / "m", ignore=ignore)
    ) as engine:
        assert_matches(await engine.generate(user(a, "and", b, "Which?"), greedy(4)), phi4[2])
        assert logprobs(await engine.generate(user("Hi"), greedy()))
    assert "no vision-lora folder" in caplog.text


async def test_phi4s_lora_is_downloaded_with_it(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("phi4_multimodal")
    files = [str(path.relative_to(source)) for path in source.rglob("*.*")]

    def download(name, allow_patterns, ignore_patterns=None, **_):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            shutil.copy(source / file, tmp_path / file)
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    async with Engine("some/phi") as engine:
        with pytest.raises(InvalidRequestError, match="with its vision LoRA"):
            await engine.generate(user("Hi"), greedy())


@pytest.mark.parametrize("fault", ["lacks", "unexpected"])
async def test_phi4_loses_no_part_of_its_lora_in_silence(checkpoint, tmp_path, fault):
    lost = "model.layers.1.mlp.down_proj.lora_B.vision.weight" * (fault == "lacks")
    folder = changed(
        checkpoint("phi4mm"),
        tmp_path / "m",
        lambda all_: {n: all_[n] for n in all_.keys() - {lost}},
    )
    if not lost:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"vision_lora": None}))
    with pytest.raises(StartupError, match=f"{fault} .*lora_"):
        async with Engine(folder):
            pass


def test_phi4_cuts_an_image_as_transformers_does_and_knows_its_cost(checkpoint):
    folder, draw = checkpoint("phi4mm"), random.Random(0).randint
    family = PHI4_ORIGINAL.build(folder, Settings())
    sizes = [(1, 1), (448, 448), (1000, 1000), (1500, 1200), (3000, 70)]
    for size in sizes + [(draw(100, 1500), draw(100, 1500)) for _ in range(7)]:
        blank, crops = Image.new("RGB", size), draw(1, 6)
        theirs = Phi4MultimodalImageProcessor(dynamic_hd=crops)([blank], return_tensors="pt")
        tensors, cost = (
            family.image.process(blank, crops).tensors,
            family.image.cost(*size, crops),
        )
        for name, ours in family.exported("image", tensors).items():
            assert ours.equal(theirs[name].view_as(ours))
        assert cost.tokens == theirs["num_img_tokens"][0]
        assert cost.bytes >= sum(each.nbytes for each in tensors.values())


async def test_tensors_that_the_tower_could_not_take_are_refused(checkpoint):
    ones, holed = torch.ones(1, 3, 32, 32), torch.ones(1, 3, 32, 32)
    holed[0, 1, 5, 5] = 0
    good = {"pixel_values": torch.zeros(1, 3, 3, 448, 448), "image_sizes": [[448, 896]]}
    good["image_attention_mask"] = ones
    faults = [
        ({"image_sizes": [[448, 900]]}, "multiples of 448"),
        ({"image_sizes": [[896, 896]]}, "ask for 4 crops"),
        ({"image_sizes": [[448 << 40, 448 << 40]]}, "may have 64 crops"),
        ({"image_sizes": [[896, 448]]}, "801 places for the media's 817"),
        ({"pixel_values": torch.zeros(1, 3, 3, 336, 336)}, "of shape"),
        ({"image_pixel_values": [[0]]}, "twice"),
        ({"image_attention_mask": None}, "is missing"),
        ({"image_attention_mask": holed}, "a rectangle"),
        ({"image_attention_mask": 0 * ones}, "a rectangle"),
        ({"image_attention_mask": ones[:, :2]}, "a rectangle"),
        ({"crops": torch.zeros(1, 1, dtype=torch.uint8)}, "not crops"),
    ]
    async with Engine(checkpoint("phi4mm")) as engine:
        ids = [engine.info.placeholder_token_ids["image"]] * 801
        for change, message in faults:
            tensors = {name: t for name, t in (good | change).items() if t is not None}
            with pytest.raises(InvalidRequestError, match=message):
                await engine.generate(batched(ids, **tensors), greedy())
        assert (await engine.generate(batched(ids, **good), greedy())).token_ids
