"""A tokenizer may have tokens that the embedding table lacks, as Gemma 3's text models do."""

import json
import shutil

import msgspec
import pytest
import transformers

from bench.checkpoints import tiny
from bench.harness.inputs import user
from engine import Encoded, Engine, InvalidRequestError, Preprocessed, RawPrompt, SamplingParams
from tests.engine.asking import greedy, image, until_idle

pytestmark = pytest.mark.anyio

SOFT = "<image_soft_token>"


def add_tokens(folder):
    """Three fill the table's spare rows, so the others are past its end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<plain>", "<think>", "</think>"])
    tokenizer.add_tokens([SOFT], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.text_model(tmp_path_factory.mktemp("short_table"))
    tokenizer = add_tokens(folder)
    (folder / "chat_template.jinja").write_text("{# <think> #}" + tiny.CHATML)
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(SOFT)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder, ends[-1]


@pytest.fixture(params=["cpu", "gpu"])
def make_engine(request):
    return request.getfixturevalue("on_gpu") if request.param == "gpu" else Engine


async def test_no_source_gets_such_an_id_to_the_device(model, make_engine):
    folder, soft = model
    async with make_engine(folder) as engine:
        for call in (
            lambda: engine.generate(RawPrompt(f"a{SOFT}")),
            lambda: engine.generate("a<plain>"),
            lambda: engine.embed([SOFT]),
            lambda: engine.rerank("<plain>", ["a"]),
        ):
            with pytest.raises(InvalidRequestError, match=r"no embedding for .*'<(plain|image)"):
                await call()
        for prompt in (RawPrompt([soft]), Preprocessed([soft])):
            with pytest.raises(InvalidRequestError, match="<="):
                await engine.generate(prompt)
        with pytest.raises(InvalidRequestError, match=r"^grammar: "):
            await engine.generate("a", greedy(grammar=f"start: <[{soft}]>"))

        forced = await engine.generate("a", greedy(20, regex="x<plain>y", prediction="x<plain>y"))
        assert forced.text == "x<plain>y"
        limits = {"min_tokens": 4, "thinking_token_budget": 0, "bad_words": ["<plain>"]}
        output = await engine.generate(f"a{SOFT}", SamplingParams(max_tokens=4, **limits))
        assert len(output.token_ids) == 4
        assert soft in (await engine.tokenize(RawPrompt(SOFT))).token_ids
        await until_idle(engine)


async def test_nor_does_the_text_of_encoded_media(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    add_tokens(folder)
    async with Engine(folder) as engine:
        encoded = await engine.encode(image(1, detail="low"))
        structure = json.loads(encoded.metadata)
        structure["text"] += SOFT
        forged = Encoded(encoded.embeddings, msgspec.json.encode(structure).decode())
        with pytest.raises(InvalidRequestError, match="no embedding"):
            await engine.generate(user({"type": "image_embeds", "image_embeds": forged}))
