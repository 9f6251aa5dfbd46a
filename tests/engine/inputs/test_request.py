"""A request's options are validated once, and those that may be large are kept off the loop."""

import threading

import pytest

from engine import Engine, InvalidRequestError, RawPrompt, TooLargeError
from engine._runtime import input_processor
from tests.engine.asking import greedy

pytestmark = pytest.mark.anyio


async def test_a_wrong_option_is_named(tiny_llm):
    wrong = {
        "tools": "all",
        "chat_template_kwargs": [1],
        "reasoning_effort": "some",
        "add_generation_prompt": 1,
        "continue_final_message": 1,
        "add_special_tokens": 1,
        "truncate_prompt_tokens": 0,
        "truncation_side": "top",
        "mm_processor_kwargs": [],
        "media_io_kwargs": [],
        "cache_salt": 1,
        "priority": "high",
        "adapter": "none",
    }
    async with Engine(tiny_llm) as engine:
        for name, value in wrong.items():
            with pytest.raises(InvalidRequestError) as caught:
                await engine.generate("Hi", greedy(1), **{name: value})
            assert caught.value.param == name
        # What has no bearing on a call is not checked.
        assert (await engine.tokenize(RawPrompt("Hi"), priority="high", tools="")).token_ids


async def test_an_unknown_keyword_admits_no_request(tiny_llm):
    async with Engine(tiny_llm) as engine:
        for call in (engine.generate, engine.tokenize, engine.preprocess, engine.embed):
            with pytest.raises(TypeError, match="colour"):
                await call("Hi", colour="red")
        assert engine.stats().requests_waiting == 0


async def test_options_that_may_be_large_are_validated_in_a_worker(tiny_llm, monkeypatch):
    threads = []
    validate = input_processor.validate_request

    def spy(*args):
        threads.append(threading.get_ident())
        return validate(*args)

    monkeypatch.setattr(input_processor, "validate_request", spy)
    async with Engine(tiny_llm) as engine:
        await engine.generate("Hi", greedy(1), chat_template_kwargs={"colour": "red"})
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_an_error_keeps_its_kind_and_message_under_another_name():
    renamed = TooLargeError("it is too large", "messages[0]").with_param("input")
    assert type(renamed) is TooLargeError
    assert (renamed.message, renamed.param) == ("it is too large", "input")
    assert str(renamed) == "input: it is too large"
