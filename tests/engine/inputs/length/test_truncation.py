"""The options that open, close or cut a prompt."""

import pytest

from bench.harness.inputs import user
from engine import ContextLengthError, Engine, InvalidRequestError, RawPrompt
from tests.engine.asking import greedy, image
from tests.engine.oracle import oracle

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

BEGUN = [*user("Hi"), {"role": "assistant", "content": [{"type": "text", "text": "Well, <"}]}]


async def test_a_chat_ends_as_it_does_in_transformers(checkpoint):
    processor = oracle(checkpoint("qwen3_vl")).processor
    async with Engine(checkpoint("qwen3_vl")) as engine:
        for options in ({"add_generation_prompt": False}, {"continue_final_message": True}):
            [expected] = processor.apply_chat_template(BEGUN, tokenize=True, **options)
            assert (await engine.tokenize(BEGUN, **options)).token_ids == expected
        for chat, options, place in [
            (BEGUN, {"add_generation_prompt": True}, "continue_final_message"),
            (RawPrompt("a"), {}, "continue_final_message"),
            (user("a", image(1)), {}, "continue_final_message"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"^{place}"):
                await engine.tokenize(chat, continue_final_message=True, **options)


async def test_a_long_prompt_is_cut_on_request_but_never_its_media(checkpoint):
    chat = user("First. " * 60, image(1), "Last. " * 3)
    async with Engine(checkpoint("qwen3_vl"), max_model_len=128) as engine:

        async def ids(prompt, params=None, **options):
            params = params or greedy(2, return_token_ids=True)
            return (await engine.generate(prompt, params, **options)).prompt_token_ids

        many = RawPrompt([*range(200)])
        assert await ids(many, truncate_prompt_tokens=3) == [197, 198, 199]
        assert await ids(many, truncate_prompt_tokens=3, truncation_side="right") == [0, 1, 2]
        assert len(await ids(many, truncate_prompt_tokens=-1)) == 126
        assert await ids(RawPrompt([7]), truncate_prompt_tokens=3) == [7]
        whole = await ids(user(image(1), "Last"))
        right = {"truncate_prompt_tokens": len(whole), "truncation_side": "right"}
        assert await ids(user(image(1), "Last. " * 60), **right) == whole

        cut = await engine.preprocess(chat, truncate_prompt_tokens=80)
        outputs = [
            await engine.generate(prompt, greedy(), truncate_prompt_tokens=80, cache_salt=salt)
            for prompt, salt in ((chat, "a"), (cut, "b"))
        ]
        assert outputs[0] == outputs[1]
        assert outputs[0].usage.prompt_tokens == 80
        with pytest.raises(InvalidRequestError, match="media is in the way"):
            await ids(chat, truncate_prompt_tokens=35)
        for options in ({}, {"truncate_prompt_tokens": 150}):
            with pytest.raises(ContextLengthError, match="length is 128"):
                await ids(many, **options)
        with pytest.raises(ContextLengthError):
            await ids("a" * 10**8, truncate_prompt_tokens=9)
