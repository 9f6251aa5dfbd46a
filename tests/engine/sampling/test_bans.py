import pytest

from engine import Engine, InvalidRequestError, RawPrompt
from tests.engine.asking import greedy

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def test_a_reply_has_only_allowed_tokens_and_no_bad_word(tiny_llm):
    async with Engine(tiny_llm) as engine:
        a, b, c, space = (await engine.tokenize(RawPrompt("abc "))).token_ids
        liking = {"logit_bias": {a: 90, b: 60, c: 30}}

        async def reply(**params):
            return (await engine.generate("Hi", greedy(6, **liking | params))).text

        assert await reply() == "aaaaaa"
        assert await reply(allowed_token_ids=[c, b]) == "bbbbbb"
        assert await reply(bad_words=["a"]) == "bbbbbb"
        assert await reply(bad_words=[" aaa", "ba"]) == "aabbbb"
        assert await reply(bad_words=["aa"], allowed_token_ids=[a, space]) == "a a a "
        assert await reply(bad_words=["b"], regex="[b-d]{3}") == "ccc"
        assert await reply(bad_words=[], allowed_token_ids=[]) == "aaaaaa"
        for params, place in [
            ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
            ({"bad_words": [""]}, r"bad_words\[0\]"),
            ({"bad_words": ["a"], "allowed_token_ids": [a]}, "bad_words: no token"),
            ({"bad_words": ["ab"], "regex": "ab"}, "bad_words: no token"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"^{place}"):
                await reply(**params)
