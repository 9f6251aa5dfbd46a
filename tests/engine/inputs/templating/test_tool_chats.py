"""Calls, their results and the tools reach the model, and an odd turn changes no other."""

import copy
import itertools
import json
import re
from types import SimpleNamespace

import pytest

from bench.checkpoints import tiny
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.messages import read_messages
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.templating.template import Template
from engine._models.marks import find_marks
from tests.engine.templates import MISTRAL, NO_IDS, ONE_TURN

TOKENIZER = tiny.byte_tokenizer([])
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def read(messages):
    return read_messages(messages, Escaper(str, int), UnknownKeys())


def render(source, messages, tools=None, variables=None, **ending):
    TOKENIZER.chat_template = source
    family = SimpleNamespace(hf_processor=TOKENIZER, placeholders={"image": PLACEHOLDER})
    chat, parts = read(messages)
    before = copy.deepcopy((chat, tools))
    template = Template(family, find_marks(source))
    text = template.render(
        chat, tools, lambda text: text.count(PLACEHOLDER) == len(parts), variables, **ending
    )
    assert (chat, tools) == before
    return text.replace(PLACEHOLDER, "<image>")


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(names, content=None, arguments="{}"):
    """Each letter is a function's name, and nine times over, its call's id."""
    made = [{"id": name * 9, "function": {"name": name, "arguments": arguments}} for name in names]
    return answer(content, tool_calls=made)


def result(name, content=None):
    return {"role": "tool", "tool_call_id": name * 9, "content": content or name.upper()}


def image(source):
    return {"type": "image", "image": source}


def texts(messages):
    return [message["content"][0]["text"] for message in read(messages)[0]]


EARLIER = [user("Q"), calls("z"), result("z"), answer("Done"), user("Next")]


@pytest.mark.parametrize("source", [NO_IDS, ONE_TURN, MISTRAL])
def test_results_in_any_order_give_the_prompt_that_transformers_gives(source):
    start = [*EARLIER, calls("abc", "", arguments={})]
    start[1] = calls("z", "", arguments={})
    TOKENIZER.chat_template = source
    in_order = [*start, *map(result, "abc")]
    expected = TOKENIZER.apply_chat_template(in_order, tokenize=False, add_generation_prompt=True)
    for order in itertools.permutations("abc"):
        assert render(source, [*start, *map(result, order)]) == expected


def test_a_results_media_moves_with_it():
    sent = [user("Q"), calls("ab"), result("b", [image(b"b")]), result("a", [image(b"a")])]
    places = [(part.source, part.message, part.where) for part in read(sent)[1]]
    assert places == [(b"a", 2, "messages[3].content[0]"), (b"b", 3, "messages[2].content[0]")]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calls("ab"), result("b")], ["", "This call has no result.", "B"]),
        ([calls("ab"), result("a")], ["", "A"]),
        ([calls("ab"), result("b"), user("U"), result("a")], ["", "A", "B", "U"]),
        ([calls("a", "1"), calls("b", "2"), result("b"), result("a")], ["1", "A", "2", "B"]),
        ([calls("aa"), result("a", "1"), result("a", "2")], ["", "1", "2"]),
        ([calls("ab"), result("b"), result("", "no id")], ["", "no id", "B"]),
        ([calls("a"), result("x"), result("a")], ["", "A", "X"]),
    ],
)
def test_no_result_stands_in_another_calls_position(messages, expected):
    assert texts(messages) == expected


@pytest.mark.parametrize("source", [NO_IDS, ONE_TURN, MISTRAL])
def test_a_result_that_comes_after_a_later_call_names_its_own(source):
    chat = [user("Q"), calls("ab", arguments='{"city": "Rome"}'), result("a"), calls("c")]
    prompt = render(source, [*chat, result("b"), result("c")])
    told = prompt.index('The result of b with {"city": "Rome"}:')
    assert "B" not in prompt[:told] and "B" in prompt[told:] and "C" not in prompt[told:]


@pytest.mark.parametrize(
    ("source", "odd", "expected"),
    [
        (
            NO_IDS,
            [calls("a", arguments='{"path": "a.t'), user("U")],
            '<assistant><tool_call><function=a>arguments={"path": "a.t</tool_call><end>'
            "<user>U<end><assistant>",
        ),
        (
            NO_IDS,
            [calls("a", arguments="[1]")],
            "<assistant><tool_call><function=a>arguments=[1]</tool_call><end><assistant>",
        ),
        (
            ONE_TURN,
            [calls("a", "Look"), result("a")],
            "<assistant>Look<|tool_call>call:a;<result>A;",
        ),
        (
            ONE_TURN,
            [calls("a", "Look"), result("a"), calls("b"), result("b")],
            "<assistant>Look<|tool_call>call:a;<result>A;<|tool_call>call:b;<result>B;",
        ),
        (
            ONE_TURN,
            [answer("Look"), calls("a"), result("a")],
            "<assistant>Look<|tool_call>call:a;<result>A;",
        ),
        (
            ONE_TURN,
            [calls("a")],
            "<assistant><|tool_call>call:a;<result>This call has no result.;",
        ),
        (ONE_TURN, [result("a")], "<user>The result of the call:\nA<end><assistant>"),
        (
            ONE_TURN,
            [calls("ab"), result("a", [image(b"a")]), result("b")],
            "<assistant><|tool_call>call:a;<|tool_call>call:b;<result>;<result>B;"
            "<user><image><end><assistant>",
        ),
        (
            MISTRAL,
            [calls("a", "Look"), result("a"), answer("So"), user("U")],
            "Look[TOOL_CALLS]a[CALL_ID]aaaaaaaaa[ARGS]</s>[RESULT]aaaaaaaaa:A;So</s>[INST]U[/INST]",
        ),
        (
            MISTRAL,
            [calls("a"), result("a"), user("U")],
            "[TOOL_CALLS]a[CALL_ID]aaaaaaaaa[ARGS]</s>[RESULT]aaaaaaaaa:A; </s>[INST]U[/INST]",
        ),
        (MISTRAL, [answer(None), user("U")], " </s>[INST]U[/INST]"),
        (MISTRAL, [answer("So")], "So</s>[INST][/INST]"),
        (
            MISTRAL,
            [answer("So", reasoning="Hm"), user("U")],
            "[THINK]Hm[/THINK]So</s>[INST]U[/INST]",
        ),
    ],
)
def test_an_odd_turn_changes_only_itself_and_the_prompt_ends_in_an_open_turn(source, odd, expected):
    earlier = render(source, EARLIER, add_generation_prompt=False)
    assert render(source, EARLIER + odd) == earlier + expected


def test_no_turn_is_opened_unless_that_is_asked_for():
    chat = [user("Q"), answer("So")]
    assert render(MISTRAL, chat, add_generation_prompt=False) == "[INST]Q[/INST]So</s>"


def test_our_own_ids_go_back_to_a_template_that_wants_short_ones():
    ids = [f"call_{letter * 24}" for letter in "ab"]
    made = [{"id": id_, "function": {"name": "f"}} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": id_[-1]} for id_ in ids[::-1]]
    chat = [user("Q"), answer(None, tool_calls=made), *results]
    prompt = render(MISTRAL, chat)
    first, second = re.findall(r"\[CALL_ID\]([A-Za-z0-9]{9})\[", prompt)
    assert first != second
    assert prompt.endswith(f"[RESULT]{first}:a;[RESULT]{second}:b;")
    assert render(MISTRAL, [*chat, answer("So"), user("U")]).startswith(prompt)


def test_mistrals_thought_is_closed_in_the_prompt_to_turn_it_off():
    prompt = render(MISTRAL, [user("Q")], variables={"enable_thinking": False})
    assert prompt == "[INST]Q[/INST][THINK][/THINK]"


def tools(properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def shown(properties, **more):
    return render(ONE_TURN, [user("Q")], tools(properties, **more)).partition("<user>")[0]


STRING = {"type": "string"}
NULL = {"type": "null"}
PLACE = {"type": "object", "properties": {"zip": STRING}}
TO_PLACE = {"$ref": "#/$defs/Place"}
TO_NODE = {"$ref": "#/$defs/Node"}
DEFINITIONS = {"$defs": {"Place": PLACE, "Node": {"type": "object", "properties": {"up": TO_NODE}}}}


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (TO_PLACE, "object(zip:string;)"),
        (TO_PLACE | {"description": "Where."}, "objectWhere.(zip:string;)"),
        ({"allOf": [TO_PLACE]}, "object(zip:string;)"),
        ({"anyOf": [TO_PLACE, NULL]}, "object?(zip:string;)"),
        (PLACE | {"type": ["object", "null"]}, "object?(zip:string;)"),
        ({"anyOf": [{"type": "integer"}, STRING]}, "integer or string"),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "string['a', 'b']"),
        (
            {"anyOf": [TO_PLACE, STRING]},
            'object or stringOne of: [{"type": "object", "properties": {"zip": {"type": "string"}}}'
            ', {"type": "string"}]',
        ),
        (TO_NODE, "object(up:objectIt has the form of Node.;)"),
        ({"$ref": "#/$defs/Gone"}, ""),
        ({"const": "a"}, "string['a']"),
        ({"type": "integer", "enum": [1, 2]}, 'integerIts schema also has: {"enum": [1, 2]}'),
        (
            {"type": "array", "prefixItems": [TO_PLACE]},
            f"arrayIts schema also has: {json.dumps({'prefixItems': [PLACE]})}",
        ),
    ],
)
def test_a_schema_is_written_out_for_a_template_that_cannot_follow_it(field, expected):
    assert shown({"a": field}, **DEFINITIONS) == f"a:{expected};"


def test_a_template_that_shows_whole_schemas_gets_them_as_they_are():
    given = tools({"a": {"anyOf": [TO_PLACE, NULL]}}, **DEFINITIONS)
    TOKENIZER.chat_template = NO_IDS
    expected = TOKENIZER.apply_chat_template([user("Q")], tools=given, tokenize=False)
    assert render(NO_IDS, [user("Q")], given, add_generation_prompt=False) == expected


@pytest.mark.parametrize("keyword", ["properties", "anyOf", "allOf"])
def test_references_that_multiply_stay_bounded(keyword):
    definitions = {"D200": PLACE}
    for level in range(200):
        inner = {"$ref": f"#/$defs/D{level + 1}"}
        four = dict.fromkeys("abcd", inner) if keyword == "properties" else [inner] * 4
        definitions[f"D{level}"] = {"type": "object", keyword: four}
    text = shown({"a": {"$ref": "#/$defs/D0"}, "b": STRING}, **{"$defs": definitions})
    assert text.endswith("b:string;")
    assert len(text) < 20 * len(str(definitions))
