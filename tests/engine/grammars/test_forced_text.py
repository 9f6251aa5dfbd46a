"""Forced text is found with a bounded look ahead, and gives the masks of llguidance's own."""

import json
import random

import numpy as np
import pytest
import transformers
from llguidance import LLMatcher

from engine import InvalidRequestError, SamplingParams
from engine._grammars.compiler import GrammarCompiler
from engine._models.tokenizer import Tokenizer

ITEM = {"type": "object", "properties": {"description_of": {"const": "some fixed words"}}}
PROPERTIES = {
    "shop_name": {"type": "string", "maxLength": 8},
    "überschrift 漢字": {"enum": ["cat", "cow", "category"]},
    "total": {"type": "integer", "minimum": 0, "maximum": 999},
    "nothing": {"type": "null"},
    "items": {"type": "array", "maxItems": 2, "items": ITEM | {"additionalProperties": False}},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
}


@pytest.fixture(scope="module")
def compiler():
    published = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    size = len(published)
    return GrammarCompiler(Tokenizer(published.backend_tokenizer), size, [published.eos_token_id])


def tokens_of(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    "lark",
    [
        f"start: %json {json.dumps(SCHEMA)}",
        "start: /(The quick brown fox jumps\\. ){30}[ab]end/",
        'start: "call" <[1]> "name:" <[1]> /[a-z]{2}/ <[1]> ("yes" | "no way")',
    ],
)
def test_the_masks_are_those_of_llguidance(compiler, lark):
    start = compiler.compile(SamplingParams(grammar=lark))
    trie, _ = compiler._get_tables()
    for seed in range(6):
        rng = random.Random(seed)
        ours = start.copy()
        theirs = LLMatcher(trie, lark)
        while not theirs.is_stopped():
            allowed = tokens_of(theirs.compute_bitmask())
            assert (tokens_of(ours.allowed()), ours.complete) == (allowed, False)
            token = rng.choice(allowed)
            ours.accept(token)
            theirs.consume_token(token)
        assert ours.complete


def test_the_work_for_a_token_does_not_grow_with_the_forced_text(compiler, monkeypatch):
    lengths = []
    encode = Tokenizer.encode

    def spy(tokenizer, text):
        lengths.append(len(text))
        return encode(tokenizer, text)

    monkeypatch.setattr(Tokenizer, "encode", spy)
    two_gigabytes = "start: /[xy]/ A{10000}\nA: /(abcdefghij){20000}/"
    grammar = compiler.compile(SamplingParams(grammar=two_gigabytes))
    reply = []
    for _ in range(400):
        reply.append(tokens_of(grammar.allowed())[0])
        grammar.accept(reply[-1])
    text = compiler._tokenizer.decode(reply)
    assert text[1:] == ("abcdefghij" * 400)[: len(text) - 1]
    assert len(text) < sum(lengths) < 4 * len(text)


def test_a_grammar_whose_matcher_cannot_go_back_is_still_followed(compiler):
    lark = 'start: "Name: " word "and so on"\nword[stop=" "]: /[a-z]{1,3}/'
    grammar = compiler.compile(SamplingParams(grammar=lark))
    assert not any(grammar.forced())
    for token in compiler._tokenizer.encode("Name: ab"):
        assert token in tokens_of(grammar.allowed())
        grammar.accept(token)


def test_forced_text_does_not_hide_a_token_that_is_named_by_its_id(compiler):
    grammar = compiler.compile(SamplingParams(grammar='start: "yes, it is so" | <[1234]>'))
    assert 1234 in tokens_of(grammar.allowed())


def test_a_grammar_is_bounded_in_size_and_in_copies(compiler):
    with pytest.raises(InvalidRequestError, match=r"^json_schema: it may have 4,194,304"):
        compiler.compile(SamplingParams(json_schema={"enum": [10**4000] * 1100}))
    grammar = compiler.compile(SamplingParams(grammar='start: "a"\n#' + "x" * 1_000_000))
    with pytest.raises(InvalidRequestError, match="times the choices"):
        for _ in range(128):
            grammar.copy()
