"""Tests vLLM's fields for structured outputs."""

import json

from bench.harness.inputs import user
from tests.frontends.openai.sdk import refusal

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
SEVEN = {"type": "array", "items": {"const": 7}, "minItems": 2, "maxItems": 2}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
GBNF = '# A greeting\nroot ::= first-word " " [7-7]{2}\nfirst-word ::= "hé"\n'


def texts(server, fields):
    """Return the set of the replies' texts, from each route that generates."""
    replies = [
        server.http.post(path, json=fields | prompt)
        for path, prompt in [
            (CHAT, {"messages": user("Hi")}),
            (COMPLETIONS, {"prompt": "Hi"}),
            (RESPONSES, {"input": "Hi"}),
        ]
    ]
    assert [reply.status_code for reply in replies] == [200] * 3, replies[0].text
    chat, completion, response = (reply.json() for reply in replies)
    return {
        chat["choices"][0]["message"]["content"],
        completion["choices"][0]["text"],
        response["output"][0]["content"][0]["text"],
    }


def test_each_kind_holds_the_reply_under_both_of_its_names(server):
    for given, allowed in [
        ({"json": SEVEN | {"uniqueItems": True}}, {"[7, 7]"}),
        ({"json": json.dumps(SEVEN)}, {"[7, 7]"}),
        ({"regex": "a{3}"}, {"aaa"}),
        ({"choice": ['a"b', "ü|\n\x7f"]}, {'a"b', "ü|\n\x7f"}),
        ({"grammar": GBNF}, {"hé 77"}),
        ({"grammar": '?start: "lark"'}, {"lark"}),
    ]:
        assert texts(server, {"structured_outputs": given}) <= allowed
        assert texts(server, {f"guided_{kind}": value for kind, value in given.items()}) <= allowed


def test_any_object_and_the_space_inside_one(server):
    def reply(**fields):
        fields |= {"prompt": "Hi", "max_tokens": 2, "logit_bias": {tab: 100}}
        return server.http.post(COMPLETIONS, json=fields).json()["choices"][0]["text"]

    [tab] = server.http.post("/tokenize", json={"prompt": "\t"}).json()["tokens"]
    assert reply(structured_outputs={"json_object": True, "json": None}).startswith("{")
    assert reply(response_format={"type": "json_object"}).startswith("{")
    assert reply(guided_json=SEVEN) == "[7"
    assert reply(guided_json=SEVEN, guided_whitespace_pattern="\t") == "[\t"


def test_a_mistake_is_named_as_the_caller_wrote_it(server):
    chain = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(2000))
    for fields, param in [
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"type": "colour"}}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": [1]}, "guided_choice[0]"),
        ({"guided_grammar": "root ::= nothing"}, "guided_grammar"),
        ({"guided_grammar": chain + 'r2000 ::= "a"'}, "guided_grammar"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"guided_regex": "a", "regex": "a"}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_regex": "a", **TOOLS}, "guided_regex"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ]:
        assert refusal(server, CHAT, {"messages": user("Hi"), **fields}) == param
