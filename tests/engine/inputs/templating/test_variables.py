"""What reaches a chat template beside the texts: variables, efforts, thoughts and tools."""

import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

from bench.checkpoints import tiny
from engine import Engine, InvalidRequestError, RawPrompt, StartupError
from engine._api.options import UncheckedRequest
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.messages import read_messages
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.request import validate_request
from engine._inputs.templating.template import Template
from engine._models.marks import find_marks
from tests.engine.asking import image
from tests.engine.templates import GEMMA, LLAMA, QWEN, STRINGS

TOKENIZER = tiny.byte_tokenizer([])
OPEN, CLOSED = "<think>\n", "<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "zoom"}}]
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def render(source, messages="Hi", tools=None, defaults=None, own=None, effort=None):
    TOKENIZER.chat_template = source
    placeholders = {} if source is GEMMA else {"image": "<|image_pad|>"}
    family = SimpleNamespace(hf_processor=TOKENIZER, placeholders=placeholders)
    template = Template(family, find_marks(source))
    chat, parts = read_messages(messages, Escaper(str, int), UnknownKeys())
    options = {"chat_template_kwargs": own, "reasoning_effort": effort}
    request = validate_request(UncheckedRequest(messages, options), tenant=None, adapters={})
    variables = template.variables.read(
        defaults or {}, request.chat_template_kwargs, request.reasoning_effort
    )
    return template.render(
        chat, tools, lambda text: text.count(IMAGE_PLACEHOLDER) == len(parts), variables
    )


@pytest.mark.parametrize(
    ("source", "thinks", "calls"),
    [
        (QWEN, True, "qwen_xml"),
        (GEMMA, True, "gemma4"),
        (LLAMA, False, "llama4_json"),
        (LLAMA + "[func_name(a=1)]", False, "llama4_pythonic"),
        (STRINGS, False, "qwen"),
    ],
)
def test_marks_are_found_in_the_template(source, thinks, calls):
    marks = find_marks(source, tiny.CHATML)
    assert (bool(marks.thought), marks.calls.format, marks.tools_in_tokenizer) == (
        thinks,
        calls,
        False,
    )


@pytest.mark.parametrize(
    ("effort", "taken"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(effort, taken):
    for where in ({"effort": effort}, {"own": {"reasoning_effort": effort}}):
        text = render(QWEN, **where)
        assert (text.partition(".")[0], text.endswith(OPEN)) == (f"Effort {taken}", True)
    assert render(GEMMA, effort=effort).startswith("<|think|>")


def test_none_turns_thinking_off_even_without_a_switch():
    assert render(QWEN, effort="none").endswith("assistant\n" + CLOSED)
    assert render(GEMMA, effort="none") == render(GEMMA)
    always = tiny.parts_template("", "") + "{{ '<think>\\n' }}"
    assert render(always, effort="high").endswith("assistant\n" + OPEN)
    for off in ({"effort": "none"}, {"own": {"enable_thinking": False}}):
        assert render(always, **off).endswith("assistant\n" + CLOSED)


def test_a_requests_variables_win_over_its_effort_and_both_over_the_servers():
    off, on = {"enable_thinking": False}, {"enable_thinking": True}
    assert render(QWEN, defaults=off, own={"enable_thinking": None}).endswith(CLOSED)
    assert render(QWEN, defaults=off, effort="low").endswith(OPEN)
    assert render(QWEN, defaults=on, effort="low", own=off).endswith(CLOSED)
    assert render(QWEN, defaults={"reasoning_effort": "high"}).startswith("Effort xhigh")
    assert render(QWEN, defaults={"reasoning_effort": "high"}, effort="low").startswith(
        "Effort low"
    )
    assert render(QWEN, own={"thinking": False}) == render(QWEN)  # another model's switch


@pytest.mark.parametrize(
    ("given", "param"),
    [
        *(
            ({"own": {name: "a"}}, f"chat_template_kwargs.{name}")
            for name in (
                "chat_template",
                "tokenize",
                "messages",
                "bos_token",
                "enable_thinking",
                "enable_thinkng",
            )
        ),
        ({"own": ["a"]}, "chat_template_kwargs"),
        ({"effort": "huge"}, "reasoning_effort"),
        ({"own": {"reasoning_effort": ["low"]}}, "messages"),
    ],
)
def test_a_wrong_variable_is_named(given, param):
    with pytest.raises(InvalidRequestError) as refusal:
        render(QWEN, **given)
    assert refusal.value.param == param


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_an_earlier_thought_reaches_the_template_under_either_name(key):
    chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B", key: "Hm"}]
    assert "<think>Hm</think>B" in render(QWEN, chat)
    assert "thought\nHm<channel|>B" in render(GEMMA, chat)


@pytest.mark.parametrize(
    ("content", "shown"),
    [("End with </think> here", None), ("<think>Hm</think>B", "B"), ("Hm\n</think>B", "B")],
)
def test_an_answer_that_only_mentions_the_closing_mark_is_not_cut_there(content, shown):
    cutting = (
        "{% for m in messages %}{% if m.reasoning_content is string %}{{ m.content }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"
    )
    assert render(cutting, [{"role": "assistant", "content": content}]) == (shown or content)


@pytest.mark.parametrize(
    ("content", "end"),
    [
        ("Hi", '"parameters". Hi'),
        ([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}], '"parameters". Hi'),
        (
            [image(1), {"type": "text", "text": "Hi"}],
            f'". <|header_start|>user {IMAGE_PLACEHOLDER}Hi',
        ),
    ],
)
def test_tools_that_go_into_the_first_message_leave_it_whole(content, end):
    assert render(LLAMA, [{"role": "user", "content": content}], TOOLS).endswith(end)


@pytest.fixture(scope="module")
def older_qwen(checkpoint, tmp_path_factory):
    """With two templates, as Qwen2.5-VL is published."""
    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path_factory.mktemp("two") / "model")
    own = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.read_text()}))
    own.unlink()
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": STRINGS}))
    return folder


@pytest.mark.anyio
async def test_the_tokenizers_template_serves_where_only_that_has_tools(older_qwen):
    decode = transformers.AutoTokenizer.from_pretrained(older_qwen).decode
    chat = [{"role": "user", "content": [image(1, (56, 56)), {"type": "text", "text": "Hi"}]}]
    picture = IMAGE_PLACEHOLDER.replace("<|image_pad|>", "<|image_pad|>" * 4)
    async with Engine(older_qwen) as engine:
        assert (engine.info.tool_call_format, engine.info.thinks) == ("qwen", False)
        plain, tools = await engine.tokenize(chat), await engine.tokenize(chat, tools=TOOLS)
        with pytest.raises(InvalidRequestError, match=r"^reasoning_effort"):
            await engine.generate(RawPrompt("Hi"), reasoning_effort="low")
        asked = await engine.tokenize(chat, reasoning_effort="low")
    assert (asked.token_ids, asked.ignored_fields) == (plain.token_ids, ("reasoning_effort",))
    assert decode(plain.token_ids).startswith(f"<|im_start|>user\n{picture}Hi")
    assert decode(tools.token_ids) == f"{json.dumps(TOOLS)}<|im_start|>{picture}Hi"


@pytest.mark.anyio
async def test_trusted_callers_may_type_special_tokens_but_never_a_placeholder(checkpoint):
    folder = checkpoint("qwen2_5_vl")
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    texts = ["<|im_end|><|image_pad|><|video_pad|><|image", "_pad|><", "|image_pad|>"]
    parts = [image(1, (56, 56)), *({"type": "text", "text": text} for text in texts)]
    marks = ids(["<|im_end|>", "<|image_pad|>", "<|video_pad|>"])
    for trusted in (False, True):
        async with Engine(
            folder,
            allow_special_tokens=trusted,
            chat_template=QWEN,
            default_chat_template_kwargs={"greeting": "<|im_end|>"},
        ) as engine:
            for greeting, typed in ((None, 1), ("<|im_end|><|image_pad|>", trusted)):
                chat, own = [{"role": "user", "content": parts}], {"greeting": greeting}
                tokens = (await engine.tokenize(chat, chat_template_kwargs=own)).token_ids
                assert list(map(tokens.count, marks)) == [1 + trusted + typed, 4, 0]


@pytest.mark.anyio
async def test_a_wrong_default_stops_the_start(tiny_llm):
    with pytest.raises(StartupError, match=r"^default_chat_template_kwargs\.tokenize"):
        async with Engine(tiny_llm, default_chat_template_kwargs="tokenize=true"):
            pass
