"""Whatever a template could print is measured first, and a long text's memory is reserved."""

import anyio
import pytest

from bench.harness.inputs import user
from engine import ContextLengthError, Engine, InvalidRequestError, RawPrompt
from engine._inputs.templating.template import Template
from engine._inputs.tokenization import PromptTokenizer
from engine._models.long_text import LongText
from tests.engine.asking import Gate, greedy, image, together, until_idle
from tests.engine.templates import STRINGS

pytestmark = pytest.mark.anyio

MIB = 2**20
HI = {"role": "user", "content": "Hi"}


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return [HI, {"role": "assistant", "tool_calls": calls}, HI]


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


async def test_numbers_and_nesting_count_as_the_text_that_they_become(tiny_llm, monkeypatch):
    async with Engine(tiny_llm, chat_template=STRINGS) as engine:
        renders = Gate(monkeypatch, Template, "render", after=100)
        for value in ([7**4000] * 2000, [0.5] * 100_000, nested([[]] * 16_000, 60)):
            tools = [{"type": "function", "function": {"name": "f", "parameters": {"a": value}}}]
            for chat, options in (
                (calling({"a": value}), {}),
                ([HI], {"tools": tools}),
                ([HI], {"chat_template_kwargs": {"a": value}}),
            ):
                with pytest.raises(ContextLengthError):
                    await engine.generate(chat, truncate_prompt_tokens=8, **options)
        with pytest.raises(ContextLengthError):
            await engine.generate(calling(*["[" + "[]," * 80_000 + "[]]"] * 10_000))
        assert renders.calls == 0


async def test_what_a_template_multiplies_is_refused(tiny_llm, monkeypatch):
    squares = "{% for m in messages %}{% for o in messages %}{{ o.name }}{% endfor %}{% endfor %}"
    template = squares + "{% for m in messages %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr("engine._inputs.templating.template._MAX_RENDER_SECONDS", 0.1)
    async with Engine(tiny_llm, chat_template=template) as engine:
        with pytest.raises(ContextLengthError, match="over 4,194,304 characters"):
            await engine.tokenize([HI | {"name": "n" * 1000}] * 100)
        with pytest.raises(InvalidRequestError, match="template needs over"):
            await engine.tokenize([HI] * 10_000)


async def test_a_text_far_past_the_context_is_not_tokenised_whole(tiny_llm, monkeypatch):
    async with Engine(tiny_llm) as engine:
        monkeypatch.setattr(engine._inputs._model.tokenizer, "_max_token_length", 1000)
        windows = Gate(monkeypatch, LongText, "_tokenize", after=1000)
        with pytest.raises(ContextLengthError, match="at least"):
            await engine.generate(RawPrompt("1 " * 1_000_000))
        assert windows.calls <= 3


async def test_a_long_text_is_tokenised_within_the_budget(tiny_vlm, monkeypatch):
    long = "1 " * 150_000
    chats = [RawPrompt(long), user(long, image(1, detail="low"))]
    async with Engine(tiny_vlm, media_memory_bytes=24 * MIB) as engine:
        for chat, stage in zip(chats, ("encode", "expand"), strict=True):
            with monkeypatch.context() as patch:
                gate = Gate(patch, PromptTokenizer, stage)
                async with anyio.create_task_group() as tasks:
                    options = {"truncate_prompt_tokens": 200}
                    tasks.start_soon(together, engine, [chat] * 3, greedy(1), [options] * 3)
                    await gate.reached()
                    await anyio.wait_all_tasks_blocked()
                    held = engine.stats().media_bytes_held
                    gate.open()
            assert 40 * len(long) < held < 24 * MIB  # so the other two were waiting
        with pytest.raises(InvalidRequestError, match="media_memory_bytes"):
            await engine.tokenize(RawPrompt(long * 2))
        await until_idle(engine)
