"""Each format's grammar accepts what its models write, and all that it accepts parses and fits."""

import json
import random
import re
from contextlib import suppress
from importlib import import_module
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bench.checkpoints import tiny
from engine import InvalidRequestError, Output, SamplingParams, Usage
from engine._grammars.compiler import GrammarCompiler
from engine._models.tokenizer import Tokenizer
from frontends._server.errors import callers_name, renaming
from frontends._server.tool_calls.format import Function, Offer
from frontends._server.tool_calls.grammar import with_grammar
from frontends._server.tool_calls.parser import CallParser
from tests import arbitrary

SPECIAL = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|python_start|>", "<|python_end|>"]
SPECIAL += ["[TOOL_CALLS]", "[ARGS]", "<|tool_call_start|>", "<|tool_call_end|>"]
_backend = tiny.byte_tokenizer(["<end>", *SPECIAL]).backend_tokenizer
_backend.add_tokens(["<tool_call>", "</tool_call>"])
VOCAB_SIZE = _backend.get_vocab_size()
TOKENIZER = Tokenizer(_backend)
[END] = TOKENIZER.encode("<end>")
GRAMMARS = GrammarCompiler(TOKENIZER, VOCAB_SIZE, [END])

SHORT = {"type": "string", "maxLength": 3}
ZOOM = {
    "properties": {
        "level": {"type": "integer", "minimum": 1, "maximum": 9},
        "area": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{1,2}$"},
        "box": {"type": "array", "items": {"$ref": "#/$defs/corner"}, "maxItems": 2},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "size": {"enum": ["big", 2, False]},
    },
    "required": ["level"],
    "additionalProperties": False,
    "$defs": {"corner": {"properties": {"x": {"type": "boolean"}, "y": SHORT}, "type": "object"}},
}
AREA = 'top "é"\n\\ {,}'
CALLS = [
    ("zoom", {"level": 2, "area": AREA, "code": "12", "box": [{"x": True}], "note": None}),
    ("zoom_out", {}),
]
_JSON = json.dumps(CALLS[0][1], ensure_ascii=False)
_BARE = {"level": 2, "area": AREA, "code": 12, "box": '[{"x": true}]', "note": "null"}
WRITTEN = {
    "qwen": f'<tool_call>\n{{"name": "zoom", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "zoom_out", "arguments": {}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=zoom>\n<parameter=level>\n2\n</parameter>\n"
    f"<parameter=area>\n{AREA}\n</parameter>\n<parameter=code>\n12\n</parameter>\n"
    '<parameter=box>\n[{"x": true}]\n</parameter>\n<parameter=note>\nNone\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=zoom_out>\n</function>\n</tool_call>",
    "gemma4": f'<|tool_call>call:zoom{{area:<|"|>{AREA}<|"|>,box:[{{x:true}}],code:<|"|>12<|"|>,'
    "level:2,note:null}<tool_call|><|tool_call>call:zoom_out{}<tool_call|>",
    "llama4_json": f'{{"name": "zoom", "parameters": {_JSON}}}'
    '{"type": "function", "name": "zoom_out", "parameters": {}}',
    "llama4_pythonic": f"<|python_start|>[zoom(level=2, area={json.dumps(AREA, ensure_ascii=False)}"
    ', code="12", box=[{"x": True}], note=None), zoom_out()]<|python_end|>',
    "lfm2": f"<|tool_call_start|>[zoom(level=2, area={json.dumps(AREA, ensure_ascii=False)}"
    ', code="12", box=[{"x": true}], note=None), zoom_out()]<|tool_call_end|>',
    "mistral": f"[TOOL_CALLS]zoom[ARGS]{_JSON}[TOOL_CALLS]zoom_out[ARGS]{{}}",
    "mistral_json": f'[TOOL_CALLS][{{"name": "zoom", "arguments": {_JSON}}}, '
    '{"name": "zoom_out", "arguments": {}}]',
    "glm": "<tool_call>zoom\n"
    + "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in _BARE.items())
    + "</tool_call>\n<tool_call>zoom_out\n</tool_call>",
    "glm_compact": "<tool_call>zoom"
    + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in _BARE.items())
    + "</tool_call><tool_call>zoom_out</tool_call>",
}
every_format = pytest.mark.parametrize("name", WRITTEN)


def offer(name, schema=ZOOM, required=False, parallel=True, strict=False, answer=None):
    """Return an offer of `zoom` and `zoom_out` in the format `name`."""
    call_format = import_module(f"frontends._server.tool_calls.formats.{name}").FORMAT
    functions = [Function("zoom", schema, strict, "zoom"), Function("zoom_out", {}, False, "out")]
    tokens = {mark: TOKENIZER.added_token_id(mark) for mark in SPECIAL}
    return with_grammar(Offer(call_format, tokens, functions, required, parallel, answer))


def compiled(offer):
    return GRAMMARS.compile(SamplingParams(grammar=offer.grammar))


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """Skip the trial compilation, as each large grammar would cost a process."""
    monkeypatch.setattr("engine._grammars.compiler._ALWAYS_SAFE", 1 << 22)


def accepts(offer, text):
    """Return whether the offer's grammar accepts the text as a whole reply."""
    matcher = compiled(offer).matcher
    return matcher.consume_tokens(TOKENIZER.encode(text)) and matcher.is_accepting()


def parse(offer, *chunks):
    """Return the text and each call's name and arguments, from a reply in these chunks."""
    parser = CallParser(offer)
    text = ""
    calls = []
    for number, chunk in enumerate(chunks, 1):
        reason = None if number < len(chunks) else "stop"
        more, deltas = parser.feed(Output(chunk, [], Usage(), reason))
        text += more
        for delta in deltas:
            if delta.name:
                calls.append([delta.name, ""])
            calls[delta.index][1] += delta.arguments
    return text, calls


def read(offer, written):
    """Parse a reply one character at a time, and decode its calls' arguments."""
    text, calls = parse(offer, *written)
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


@every_format
@pytest.mark.parametrize("required", [False, True])
def test_calls_as_the_model_writes_them_are_taken_and_read(name, required):
    both = offer(name, required=required)
    lead = "" if required else "Let me look.\n\n"
    assert accepts(both, lead + WRITTEN[name])
    assert read(both, lead + WRITTEN[name]) == (lead.strip(), CALLS)
    assert not accepts(offer(name, required=required, parallel=False), WRITTEN[name])
    talk = 'Is [1] < {"name": 2}?\n'
    assert accepts(both, talk) != required
    assert read(offer(name), talk) == (talk, [])


@pytest.mark.parametrize("name", ["qwen", "glm_compact"])
@pytest.mark.parametrize("required", [False, True])
def test_a_call_may_end_in_a_string(name, required):
    schema = {"properties": {"area": {"type": "string"}}, "required": ["area"]}
    written = {
        "qwen": '<tool_call>\n{"name": "zoom", "arguments": {"area": "top"}}\n</tool_call>',
        "glm_compact": "<tool_call>zoom<arg_key>area</arg_key>"
        "<arg_value>top</arg_value></tool_call>",
    }
    assert accepts(offer(name, schema, required=required), written[name])


@every_format
def test_words_after_a_call_are_text_and_force_no_other_call(name):
    made = offer(name)
    words = "That is how a call looks, with [1] < 2."
    if made.format.is_list:  # It can only end there.
        assert not accepts(made, f"{WRITTEN[name]}\n")
        return
    for calls, again in ((CALLS, ""), (2 * CALLS, f"\n\n{WRITTEN[name]}")):
        written = f"{WRITTEN[name]}\n{words}{again}"
        assert accepts(made, written)
        assert read(made, written) == ("", calls)
        for chunks in ([written], written):
            parser = CallParser(made)
            for number, chunk in enumerate(chunks, 1):
                parser.feed(Output(chunk, [], Usage(), "stop" if number == len(chunks) else None))
            assert parser.text_after_calls == words


@pytest.mark.parametrize("name", ["qwen", "qwen_xml"])
@pytest.mark.parametrize("prose", ["<tool_call>\nis the tag.", "<tool_call>s are how I call."])
def test_a_reply_may_open_with_a_mention_of_the_tag(name, prose):
    assert accepts(offer(name), prose)
    assert read(offer(name), prose) == (prose, [])


@every_format
@pytest.mark.parametrize(
    ("right", "wrong"),
    [(r"\b2", "0"), ("12", "1x"), ("note", "nose"), ("[tT]rue", "1"), ("_out", "")],
)
def test_auto_holds_a_call_to_its_schema(name, right, wrong):
    assert not accepts(offer(name), re.sub(right, wrong, WRITTEN[name]))


@every_format
@pytest.mark.parametrize(
    "prose",
    [
        "Calls start with {tag} here.",
        "Calls start with `{tag}`, or {tag}{tag}",
        "{tag} starts a call, and zoom is a tool.",
        "The form is:\n{tag}{lead}example{after_name}...",
        "It would be {tag}{lead}zoo",
    ],
)
def test_a_mention_of_the_tag_is_text_and_a_call_may_follow_it(name, prose):
    made = offer(name)
    call_format = made.format
    lead = call_format.leads()[0]
    after_name = "" if call_format.after_name in SPECIAL else call_format.after_name
    prose = prose.format(tag=call_format.tag, lead=lead, after_name=after_name)
    assert accepts(made, prose)
    assert read(made, prose) == (prose, [])
    assert accepts(made, f"{prose}.{WRITTEN[name]}")
    assert read(made, f"{prose}.{WRITTEN[name]}") == (f"{prose}.", CALLS)
    assert not accepts(made, f"{prose}.{WRITTEN[name]}".replace("level", "lever"))


@pytest.mark.parametrize("name", [name for name in WRITTEN if "llama" not in name])
def test_a_reply_that_opens_like_a_call_must_name_an_offered_function(name):
    assert not accepts(offer(name), WRITTEN[name].partition("zoom")[0] + "pan")


@pytest.mark.parametrize("name", ["qwen", "gemma4", "llama4_pythonic"])
def test_a_reply_may_have_any_number_of_mentions(name):
    made = offer(name)
    assert accepts(made, f"A {made.format.tag} a[0] " * 2100 + WRITTEN[name])


def test_mistrals_list_of_calls_may_follow_a_space():
    written = WRITTEN["mistral_json"].replace("[{", " [{", 1)
    assert accepts(offer("mistral_json"), written)
    assert read(offer("mistral_json"), written) == ("", CALLS)


@pytest.mark.parametrize("schema", [ZOOM, {}])
def test_glms_marks_may_be_special_tokens(schema):
    marks = [
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ]
    backend = tiny.byte_tokenizer(["<end>", *marks]).backend_tokenizer
    size = backend.get_vocab_size()
    tokenizer = Tokenizer(backend)
    plain = offer("glm", schema)
    made = with_grammar(replace(plain, special_tokens=tokenizer.specials(marks)))
    compiler = GrammarCompiler(tokenizer, size, tokenizer.encode("<end>"))
    matcher = compiler.compile(SamplingParams(grammar=made.grammar)).matcher
    assert matcher.consume_tokens(tokenizer.encode(WRITTEN["glm"]))
    assert matcher.is_accepting()


@pytest.mark.parametrize("name", ["mistral", "llama4_json"])
@pytest.mark.parametrize("required", [False, True])
def test_a_thousand_functions_fit_in_a_grammar(name, required):
    few = offer(name)
    others = [Function(f"zoom_{number}", {}, False, "other") for number in range(1022)]
    many = with_grammar(replace(few, functions=[*others, *few.functions], required=required))
    assert accepts(many, WRITTEN[name])
    assert read(many, WRITTEN[name]) == ("", CALLS)


def test_many_large_strict_schemas_fit_in_a_grammar():
    schema = {"properties": {f"key{number}": {"type": "integer"} for number in range(24)}}
    functions = [Function(f"f{number}", schema, True, "f") for number in range(1024)]
    many = with_grammar(replace(offer("mistral"), functions=functions))
    matcher = compiled(many).matcher
    assert matcher.consume_tokens(TOKENIZER.encode('[TOOL_CALLS]f1023[ARGS]{"key3": 1'))
    assert not matcher.validate_tokens(TOKENIZER.encode("."))


@pytest.mark.parametrize("required", [False, True])
def test_descriptions_are_left_out_of_the_grammar(required):
    field = {"type": "integer", "description": "At length."}
    schema = {"properties": {"description": field}, "required": ["description"], "title": "Long."}
    made = offer("mistral", schema, required=required)
    assert "At length." not in made.grammar
    assert accepts(made, '[TOOL_CALLS]zoom[ARGS]{"description": 1}')
    assert not accepts(made, '[TOOL_CALLS]zoom[ARGS]{"description": "a"}')


@every_format
def test_a_string_streams_before_its_call_ends(name):
    [[_, arguments]] = parse(offer(name), WRITTEN[name].partition("top")[0] + "to")[1]
    assert arguments.endswith('"area": "to')


@given(st.sampled_from(list(WRITTEN)), st.lists(st.integers(0, 330), min_size=1, max_size=60))
def test_it_does_not_matter_where_a_reply_is_split(name, cuts):
    written = "So <tool [ \n" + WRITTEN[name]
    cuts = sorted(cuts)
    chunks = [written[start:end] for start, end in pairwise([0, *cuts])]
    assert parse(offer(name), *chunks) == parse(offer(name), written[: cuts[-1]])


@every_format
def test_whatever_the_grammar_allows_fits_the_schema(name):
    schema = ZOOM | {"properties": ZOOM["properties"] | {"area": SHORT}}
    made = offer(name, schema, required=True, strict=True)
    chooser = random.Random(0)
    keys = set()
    start = compiled(made)
    for _ in range(25):
        grammar = start.copy()
        tokens = []
        while not grammar.complete:
            allowed = np.flatnonzero(np.unpackbits(grammar.allowed(), bitorder="little"))
            tokens.append(int(chooser.choice(allowed)))
            grammar.accept(tokens[-1])
        text, calls = read(made, TOKENIZER.decode([token for token in tokens if token != END]))
        assert (text, bool(calls)) == ("", True)
        for function, arguments in calls:
            jsonschema.validate(arguments, schema if function == "zoom" else {"maxProperties": 0})
            keys |= arguments.keys()
    assert len(keys) >= 4


@every_format
def test_with_a_response_format_a_reply_is_that_or_calls(name):
    schema = {"properties": {"name": SHORT}, "required": ["name"], "type": "object"}
    either = offer(name, answer=Function("", schema, True, "answer"))
    for written, meant in (
        (WRITTEN[name], ("", CALLS)),
        ('{"name": "zo"}', ('{"name": "zo"}', [])),
    ):
        assert accepts(either, written)
        assert read(either, written) == meant
    assert not accepts(either, "Hello")


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "string"}, "5\n", "5"),
        ({"type": "string"}, "\n", ""),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, " a\n\n", " a\n"),
        ({"type": "number"}, "-5e2\n", -500),
        ({"type": ["string", "integer"]}, "5\n", 5),
        ({"type": ["string", "integer"]}, "5.5\n", "5.5"),
        ({}, '{"a": [1]}\n', {"a": [1]}),
        ({}, '"a"\n', '"a"'),
        ({}, "NaN\n", "NaN"),
        ({"type": "array", "items": False, "prefixItems": [False]}, "any\n", "any"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, written, meant):
    made = offer("qwen_xml", {"properties": {"a": schema}})
    written = f"<function=zoom>\n<parameter=a>\n{written}</parameter>\n</function>"
    written = f"<tool_call>\n{written}\n</tool_call>"
    assert accepts(made, written)
    assert read(made, written) == ("", [("zoom", {"a": meant})])


@pytest.mark.parametrize("schema", [{}, {"properties": {"first name": {"type": "integer"}}}])
def test_a_bare_key_may_have_a_space(schema):
    made = offer("gemma4", schema)
    written = "<|tool_call>call:zoom{first name:1}<tool_call|>"
    assert accepts(made, written)
    assert read(made, written) == ("", [("zoom", {"first name": 1})])


@every_format
def test_the_extremes_of_a_type_are_no_obstacle(name):
    extremes = {
        "level": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "ratio": {"type": "number", "minimum": -1.79e308, "maximum": 1.79e308},
        "area": {"type": "string", "maxLength": 2**53},
        "mark": {"const": "\x7f"},
    }
    assert accepts(offer(name, ZOOM | {"properties": ZOOM["properties"] | extremes}), WRITTEN[name])


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_may_escape_any_character_of_a_json_string(strict):
    arguments = json.dumps({"level": 2, "area": "é😀"})
    call = f'<tool_call>\n{{"name": "zoom", "arguments": {arguments}}}\n</tool_call>'
    assert "\\u00e9" in call and accepts(offer("qwen", ZOOM, strict=strict), call)
    grammar = GRAMMARS.compile(SamplingParams(json_schema={"type": "string", "maxLength": 2}))
    assert grammar.matcher.consume_tokens(TOKENIZER.encode(json.dumps("é😀")))


def test_a_special_mark_cannot_be_spelt():
    made = offer("gemma4")
    escape = TOKENIZER.escape
    assert not accepts(made, escape("<|tool_call>"))
    assert not accepts(made, WRITTEN["gemma4"].replace("top", escape('<|"|>')))


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "llama4_pythonic"])
@pytest.mark.parametrize(
    ("inner", "place"),
    [
        ({"type": "array", "uniqueItems": True}, "zoom.properties.a.uniqueItems"),
        ({"type": "string", "format": "colour"}, "zoom.properties.a.format"),
        ({"$ref": "#/$defs/gone"}, "zoom.properties.a.$ref"),
        ({"$ref": "#/properties/a"}, "zoom"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "zoom.properties.a.maximum"),
        ({"type": "string", "minLength": 5, "maxLength": 1}, "zoom.properties.a.minLength"),
        ({"type": "integer", "minimum": 10**30}, "zoom.properties.a.minimum"),
        ({"type": "integer", "multipleOf": 2**31}, "zoom.properties.a.multipleOf"),
        ({"type": "array", "minItems": "2"}, "zoom.properties.a.minItems"),
        ({"prefixItems": [{}], "items": False, "minItems": 2}, "zoom.properties.a.minItems"),
        ({"items": [{}], "additionalItems": False}, "zoom.properties.a.additionalItems"),
        ({"not": {"type": "string"}}, "zoom.properties.a.not"),
        ({"type": "object", "maxProperties": 0}, "zoom.properties.a.maxProperties"),
        ({"$dynamicRef": "#x"}, "zoom.properties.a.$dynamicRef"),
        ({"type": "string", "enum": [1, "x"]}, "zoom.properties.a.type"),
        ({"enum": ["a", "bbb"], "minLength": 2}, "zoom.properties.a.minLength"),
        ({"enum": [1, 50], "maximum": 9}, "zoom.properties.a.maximum"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_only_strict_refuses_it(name, inner, place):
    schema = {"properties": {"a": inner, "b": inner}}
    lenient = offer(name, schema)
    by_engine = [callers_name(path, lenient.names) for path in compiled(lenient).ignored]
    assert place in [*lenient.ignored, *by_engine]
    assert place.replace(".a.", ".b.") in [*lenient.ignored, *by_engine]
    with pytest.raises(InvalidRequestError) as refusal:
        made = offer(name, schema, strict=True)
        with renaming(made.names):
            compiled(made)
    assert refusal.value.param == place


PIECES = st.sampled_from(
    sorted({piece for text in WRITTEN.values() for piece in re.findall(r"<[^<>]*>|\w+|\W", text)})
)


@given(
    st.sampled_from(list(WRITTEN)),
    st.booleans(),
    st.integers(0, 330),
    st.lists(PIECES | st.text(max_size=3), max_size=30),
)
def test_arbitrary_text_is_parsed_alike_in_any_pieces(name, required, start, pieces):
    made = offer(name, required=required)
    pieces = [WRITTEN[name][:start], *pieces]
    assert parse(made, *pieces) == parse(made, "".join(pieces))


@every_format
def test_an_arbitrary_schema_gives_a_grammar_or_a_refusal(name):
    rng = random.Random(name)
    accepted = 0
    for _ in range(arbitrary.ROUNDS):
        schema = arbitrary.mutated(rng, arbitrary.SCHEMA, arbitrary.KEYWORDS)
        with suppress(InvalidRequestError):
            compiled(offer(name, schema, required=rng.random() < 0.3, strict=rng.random() < 0.3))
            accepted += 1
    assert arbitrary.ROUNDS // 3 < accepted < arbitrary.ROUNDS
