"""Mistral's checkpoints, whose tokenizers and processors need more than their files say."""

import base64
import json

import pytest
import tokenizers

from bench.checkpoints import tiny
from bench.harness.inputs import user
from engine import Engine, RawPrompt
from engine._models.families.family import read_config, read_hf_processor
from tests.engine.asking import assert_matches, greedy, image
from tests.engine.oracle import Oracle
from tests.engine.trained import SMALL, copy_of, update_json

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def test_the_wrong_split_pattern_is_corrected(checkpoint, tmp_path):
    folder = copy_of(checkpoint("mistral3"), tmp_path)
    update_json(folder / "config.json", transformers_version="4.50.0")
    # `transformers` corrects only a tokenizer of about the published size.
    words = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *(f"w{n}" for n in range(100_000))]
    model = tokenizers.models.BPE({word: id_ for id_, word in enumerate(words)}, [])
    tiny.tokenizer_of(model, ["[INST]", "[IMG]"]).save_pretrained(folder)
    processor = read_hf_processor(folder, read_config(folder))
    pieces = processor.tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("iPhone")
    assert [piece for piece, _ in pieces] == ["i", "Phone"]


async def test_a_checkpoint_without_a_processor_file(checkpoint, tmp_path):
    folder = copy_of(checkpoint("mistral3"), tmp_path)
    reference = Oracle(folder)
    reference.processor.image_processor.size.longest_edge = 224  # as in its config.json
    chat = user(image(1, (300, 100)), "What?")
    (folder / "processor_config.json").unlink()
    async with Engine(folder, **SMALL) as engine:
        assert_matches(await engine.generate(chat, greedy(3)), reference.greedy(chat, 3))


async def test_a_checkpoint_with_tekken_json_alone(checkpoint, tmp_path):
    folder = copy_of(checkpoint("mistral3"), tmp_path)
    for name in ("processor_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "chat_template.jinja").unlink()
    specials = ["<unk>", "<s>", "</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tekken = {
        "config": {"pattern": r"\S+|\s+"},
        "vocab": [{"token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    update_json(folder / "config.json", image_token_index=3)
    template = "{{ bos_token }}" + tiny.parts_template("", "</s>", image="[IMG]")
    async with Engine(folder, chat_template=template, **SMALL) as engine:
        tokens = (await engine.tokenize(user(image(1, (56, 28)), "Hi"))).token_ids
        assert await engine.detokenize(tokens) == (
            "<s>user\n[IMG][IMG][IMG_END]Hi</s>\nassistant\n"
        )
        assert (await engine.tokenize(RawPrompt("a"))).token_ids == [1, len(specials) + ord("a")]
