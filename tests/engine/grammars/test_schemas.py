"""Schemas as zod and pydantic write them."""

import json
import random
from decimal import Decimal
from enum import StrEnum
from typing import Annotated

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from bench.checkpoints import tiny
from engine import Engine, InvalidRequestError, SamplingParams
from engine._grammars.compiler import GrammarCompiler
from engine._grammars.schemas import SchemaRewriter
from engine._models.tokenizer import Tokenizer
from tests import arbitrary
from tests.engine.asking import together

BYTES = LLTokenizer("byte")
LENIENT = {"x-guidance": {"lenient": True}}
VALIDATOR = jsonschema.Draft202012Validator
LARK_PIECES = [
    *(
        "start: ",
        "\nx: ",
        "x",
        "root ::= ",
        '"a"',
        "/a/",
        " ",
        "\n",
        "|",
        "*",
        "{2}",
        "(",
        ")",
        "<[1]>",
    ),
    *(
        "%json ",
        "{}",
        '{"not": {}}',
        '{"propertyNames": {"enum": 1}}',
        "[1]",
        "%ignore ",
        "\\",
        "#",
    ),
]
Side = StrEnum("Side", {"left": "a b", "right": "c.é"})


def record(**names):
    values = {"type": "object", "additionalProperties": {"type": "integer"}}
    return values | {"propertyNames": {"type": "string", **names}}


def decimal(ending):
    """The string of a Decimal in pydantic 2.12."""
    return {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + ending}


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


MONEY = decimal(r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)")
SHORT = Annotated[str, pydantic.Field(min_length=2, max_length=3)]
AHEAD = {"type": "string", "pattern": "^(?!a)", "maxLength": 2}


def enforceable(schema, where):
    return SchemaRewriter(where).rewrite(schema, where)


def fits(schema, value):
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(enforceable(schema, "it")))
    assert not matcher.is_error()
    tokens = BYTES.tokenize_str(json.dumps(value, ensure_ascii=False))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(), [{}, {"a": 1}], [{"a": "b"}]),
        (record(pattern="^a+$", format="cuid"), [{"aa": 1}], [{"b": 1}, {"a": "b"}]),
        (record(enum=["a", "b"]) | {"required": ["a"]}, [{"a": 1, "b": 2}], [{}, {"a": "b"}]),
        (schema_of(dict[Side, int]), [{"a b": 1, "c.é": 2}], [{"cxé": 1}, {"a b": "c"}]),
        (schema_of(dict[SHORT, int]), [{"ab": 1}], [{"a": 1}, {"abcd": 1}]),
        (decimal(r"\d*\.?\d*$"), ["0", "-12.345"], ["", "-", ".", "1a"]),
        (decimal(r"\d*\.?\d{0,2}0*$"), ["12345.67"], ["1.234"]),
        (decimal(r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)"), ["123", "-0.123"], ["12.34"]),
        ({"anyOf": [{"type": "number"}, MONEY]}, [1.5, "-123.45"], ["1234", "1.234"]),
        ({"anyOf": [{"type": "number"}, AHEAD]}, [1.5], ["a"]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
        ({"type": "string", "format": "nanoid", "pattern": "^a$"}, ["a"], ["b"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 10**30}, [-5, 2**40], [0.5]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"properties": {"not": {"const": {"if": 1}}}}, [{"not": {"if": 1}}], [{"not": {}}]),
    ],
)
def test_what_can_be_said_in_other_words_is_enforced(schema, good, bad):
    for options in ({}, LENIENT):
        assert [value for value in good + bad if fits(schema | options, value)] == good


@pytest.mark.parametrize(
    ("inner", "place", "good", "bad"),
    [
        (schema_of(set[int] | None), "anyOf[0].uniqueItems", [1], ["a"]),
        ({"type": "integer", "enum": [2**60 + 1]}, "enum", 2**60 + 1, "a"),
        (AHEAD, "pattern", "bc", "bcd"),
        (schema_of(bytes), "format", "a", 1),
        (record(format="uuid"), "propertyNames", {"a": 1}, {"a": "b"}),
        ({"type": "object", "properties": {"b": {}}, "minProperties": 1}, "minProperties", {}, 1),
    ],
)
def test_the_rest_is_refused_or_ignored_by_name(inner, place, good, bad):
    schema = {"properties": {"a": inner}}
    with pytest.raises(InvalidRequestError) as caught:
        enforceable(schema, "it")
    assert caught.value.param == f"it.properties.a.{place}"
    rewriter = SchemaRewriter("it")
    rewriter.rewrite(schema | LENIENT, "it")
    assert rewriter.ignored([]) == [caught.value.param]
    assert [fits(schema | LENIENT, {"a": value}) for value in (good, bad)] == [True, False]


def test_nested_records_do_not_multiply():
    schema = {"type": "null"}
    for _ in range(20):
        schema = record(enum=list("abcdefgh")) | {"additionalProperties": schema}
    assert len(json.dumps(enforceable(schema, "it"))) < 2 * len(json.dumps(schema))


def test_a_grammars_own_text_is_left_alone():
    lark = 'start: "a: %json {\\"not\\": 1}" b\nb: %json {"type": "null"} | %json {"const": 1}'
    assert SchemaRewriter("it").rewrite_lark(lark, "it") == lark


@pytest.mark.anyio
async def test_a_random_model_writes_decimals_that_pydantic_takes(tiny_llm):
    price = pydantic.TypeAdapter(Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)])
    forms = [{"json_schema": MONEY}, {"grammar": f"start: %json {json.dumps(MONEY)}"}]
    params = [SamplingParams(max_tokens=20, seed=n, **forms[n % 2]) for n in range(12)]
    async with Engine(tiny_llm) as engine:
        outputs = await together(engine, ["Hi"] * 12, params)
    assert len({price.validate_json(output.text) for output in outputs}) > 6


@pytest.fixture(scope="module")
def compiler():
    backend = tiny.byte_tokenizer(["<end>"]).backend_tokenizer
    size = backend.get_vocab_size()
    return GrammarCompiler(Tokenizer(backend), size, [size - 1])


def random_reply(grammar, rng):
    """Returns the tokens of a whole reply, or None if it does not end soon."""
    tokens = []
    while not grammar.complete and len(tokens) < 300:
        allowed = np.flatnonzero(np.unpackbits(grammar.allowed(), bitorder="little"))
        tokens.append(int(rng.choice(allowed[:94] if rng.random() < 0.9 else allowed)))
        grammar.accept(tokens[-1])
    return tokens if grammar.complete else None


def test_an_arbitrary_schema_is_refused_or_enforced_or_its_keywords_are_named(compiler):
    rng = random.Random(0)
    checked = 0
    for _ in range(4 * arbitrary.ROUNDS):
        schema = arbitrary.mutated(rng, arbitrary.SCHEMA, arbitrary.KEYWORDS)
        try:
            grammar = compiler.compile(SamplingParams(json_schema=LENIENT | schema))
            tokens = random_reply(grammar, rng)
        except InvalidRequestError:
            continue
        if tokens and VALIDATOR(VALIDATOR.META_SCHEMA).is_valid(schema) and not grammar.ignored:
            text = compiler._tokenizer.decode_all(tokens).removesuffix("<end>")
            VALIDATOR(schema, registry=Registry()).validate(json.loads(text))
            checked += 1
    assert checked > arbitrary.ROUNDS // 10


@given(st.lists(st.sampled_from(LARK_PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_arbitrary_text_compiles_or_is_refused_by_name(compiler, text):
    for field, source in (("regex", text), ("grammar", text), ("grammar", f"start: {text}")):
        try:
            assert compiler.compile(SamplingParams(**{field: source})).allowed().any()
        except InvalidRequestError as refusal:
            assert refusal.param.startswith(field)
