"""DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR, in the layout that their makers publish."""

import json
from unittest import mock

import anyio
import pytest
import transformers
from packaging.version import Version
from PIL import Image

from bench.checkpoints import tiny_ocr
from bench.checkpoints.tiny_ocr import BOS
from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.server import Server, foveal
from engine import LLM, Engine, StartupError, convert_layout
from frontends._commands.check import check

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="it lacks these types"
)

IMAGE = image_part(data_uri(draw_image(1, 64, 48)), "auto")
OVERVIEW = "<image>" * 273
CONVERT = "<|grounding|>Convert the document to markdown."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_ocr.build(tmp_path_factory.mktemp("ocr"), "DeepseekOCR")


@pytest.fixture(scope="module")
def server(folder):
    recipe = [
        "--trust-remote-code",
        "--logits_processors=vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
        "--no-enable-prefix-caching",
        "--mm-processor-cache-gb=0",
    ]
    with Server([*foveal(), *recipe], {"model": folder}) as started:
        yield started.wait_until_ready()


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize(
    ("parts", "prompt"),
    [
        ([IMAGE, CONVERT], f"{OVERVIEW}\n{CONVERT}"),
        (["Free", "OCR.", IMAGE], f"{OVERVIEW}\nFree\nOCR."),
        ([IMAGE, f"<image>\n{CONVERT}"], f"{OVERVIEW}\n{CONVERT}"),
        (["<image>Pages.", IMAGE, IMAGE], f"{OVERVIEW}{OVERVIEW}Pages."),
        ([IMAGE, IMAGE, "A<image>B<image>"], f"A{OVERVIEW}B{OVERVIEW}"),
        ([IMAGE, "Locate <|ref|>7<|/ref|>."], f"{OVERVIEW}\nLocate <|ref|>7<|/ref|>."),
    ],
    ids=range(6),
)
def test_a_chat_becomes_the_makers_prompt(server, tokenizer, parts, prompt):
    reply = server.http.post("/tokenize", json={"messages": user(*parts)})
    assert reply.json()["tokens"] == tokenizer.encode(BOS + prompt, add_special_tokens=False)


def test_a_raw_prompt_gets_the_start_token(server, tokenizer):
    reply = server.http.post("/tokenize", json={"prompt": "a b"})
    assert tokenizer.decode(reply.json()["tokens"]) == f"{BOS}a b"


def test_other_typed_tokens_stay_text(server):
    text = f"<image>{tiny_ocr.EOS}"
    reply = server.http.post("/tokenize", json={"messages": user(text)})
    assert reply.json()["count"] == 1 + len(text)


def test_a_placeholder_without_an_image_is_refused(server):
    reply = server.http.post("/tokenize", json={"messages": user(IMAGE, "<image><image>")})
    assert reply.status_code == 400
    assert "2 image placeholders, but it has images for only 1" in reply.text


def test_the_recipes_request_bans_all_loops_but_those_of_cells(server, tokenizer):
    cell, box = tokenizer.convert_tokens_to_ids(["<td>", "<|det|>"])

    def loop_on(token):
        request = {
            "messages": user(IMAGE, "Free OCR."),
            "max_tokens": 8,
            "temperature": 0,
            "logit_bias": {token: 100},
            "skip_special_tokens": False,
            "vllm_xargs": {"ngram_size": 3, "window_size": 90, "whitelist_token_ids": [cell]},
        }
        reply = server.http.post("/v1/chat/completions", json=request)
        assert "x-ignored-fields" not in reply.headers
        return reply.json()["choices"][0]["message"]["content"]

    assert loop_on(cell) == "<td>" * 8
    banned = loop_on(box)
    assert banned.startswith("<|det|>" * 3)
    assert "<|det|>" * 4 not in banned


@pytest.mark.parametrize("kind", ["DeepseekOCR", "DeepseekOCR2", "UnlimitedOCR"])
def test_check_finds_that_it_agrees_with_transformers(tmp_path, kind):
    assert anyio.run(check, Engine(tiny_ocr.build(tmp_path, kind))) == 0


def test_transformers_does_not_read_the_text_layers(folder, monkeypatch):
    """It would join each layer's experts in host memory, on every rank."""
    auto_model = transformers.AutoModelForImageTextToText
    load = mock.Mock(wraps=auto_model.from_pretrained)
    monkeypatch.setattr(auto_model, "from_pretrained", load)
    with LLM(folder, language_model_only=True):
        assert load.call_args.kwargs["config"].text_config.num_hidden_layers == 0


@pytest.mark.parametrize(
    ("kind", "num_tokens", "attention", "gap"),
    [
        # The counts are the makers', for 3 x 3, 2 x 2 and 4 x 4 crops.
        ("DeepseekOCR", 273 + 30 * 31, ["full_attention"] * 2, "\n"),
        ("DeepseekOCR2", 257 + 4 * 144, None, "\n"),
        ("UnlimitedOCR", 273 + 40 * 41, ["reference_sliding_attention"] * 2, ""),
    ],
)
def test_each_model_has_its_own_crops_and_prompt(tmp_path, kind, num_tokens, attention, gap):
    config, processor = convert_layout(tiny_ocr.build(tmp_path, kind))
    assert getattr(config.text_config, "layer_types", None) == attention
    prompt = processor.apply_chat_template(user({"type": "image"}, "OCR."))
    assert prompt == f"{BOS}<image>{gap}OCR."
    inputs = processor(text=prompt, images=Image.new("RGB", (2000, 2000)))
    assert list(inputs["input_ids"][0]).count(config.image_token_id) == num_tokens


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vision_config": {"model_name": "siglip_so400m", "width": 1152}}, "DeepSeek-VL2 has"),
        ({"sparse_attention_config": {"dash_topk_blocks": 12}}, "Unlimited-OCR-2 has"),
        ({"norm_topk_prob": True}, "norm_topk_prob=True, and only False"),
        ({"model_type": "unlimited-ocr"}, "config.json lacks sliding_window"),
    ],
)
def test_what_transformers_would_compute_wrongly_is_refused(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(tiny_ocr.config("DeepseekOCR") | changes))
    with pytest.raises(StartupError, match=cause), LLM(tmp_path):
        pass
