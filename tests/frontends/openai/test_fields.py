"""At any depth a field is honoured, refused or named, and a wrong value is the caller's fault."""

import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from tests.frontends.openai.sdk import refusal

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
JUNK = (None, True, -1, 10**30, "x", [], [[1]], {}, {"type": []})
URL = data_uri(draw_image(71, 32, 32))
FUNCTION = {"name": "f", "strict": True, "parameters": {"properties": {}}}
CALL = {"name": "f", "arguments": "{}"}
REQUESTS = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [image_part(URL), {"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "Fine"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "stream_options": {"include_usage": True},
        "logit_bias": {"1": 1},
        "prediction": {"type": "content", "content": [{"type": "text", "text": "Hi"}]},
        "seed": 1,
        "n": 2,
    },
    COMPLETIONS: {"prompt": [[1], "a"], "logprobs": 1, "echo": False, "suffix": ""},
    RESPONSES: {
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_image", "image_url": URL, "detail": "low"}],
            },
            {"type": "function_call", "call_id": "a", **CALL},
            {"type": "function_call_output", "call_id": "a", "output": "Fine"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "metadata": {},
    },
}


def one_token(path):
    return {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}


def spoiled(value):
    """Yield copies of `value`, each with junk in one place."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ({**value, key: other} for other in (*JUNK, *spoiled(inner)))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from (
                [*value[:at], other, *value[at + 1 :]] for other in (*JUNK, *spoiled(inner))
            )


@pytest.mark.parametrize("path", REQUESTS)
def test_no_wrong_value_gets_a_500(server, path):
    short = one_token(path)
    assert server.http.post(path, json=REQUESTS[path] | short).status_code == 200
    for request in spoiled(REQUESTS[path]):
        response = server.http.post(path, json=request | short)
        assert response.status_code in (200, 400), request


def with_key(value, extra, where=""):
    """Yield copies of `value` with `extra` in one of its objects, and that object's path."""
    if isinstance(value, dict):
        yield value | extra, where
        free = {"schema", "parameters", "metadata", "logit_bias", "prediction"}
        for key in sorted(value.keys() - free):
            for inner, place in with_key(value[key], extra, f"{where}.{key}"):
                yield value | {key: inner}, place
    elif isinstance(value, list):
        for at, item in enumerate(value):
            for inner, place in with_key(item, extra, f"{where}[{at}]"):
                yield [*value[:at], inner, *value[at + 1 :]], place


@pytest.mark.parametrize("path", REQUESTS)
def test_an_unknown_key_is_named_at_any_depth_unless_it_is_null(server, path):
    request = REQUESTS[path] | one_token(path)
    for changed, place in with_key(request, {"colour": "red"}):
        response = server.http.post(path, json=changed).raise_for_status()
        assert response.headers["x-ignored-fields"] == f"{place}.colour".lstrip(".")
    assert server.log().count("field 'colour' has no effect") == 1
    for changed, _ in with_key(request, {"colour": None}):
        response = server.http.post(path, json=changed).raise_for_status()
        assert "x-ignored-fields" not in response.headers


def text(words, **more):
    return {"type": "text", "text": words, **more}


def said(**message):
    return {"messages": [*user("Hi"), {"role": "assistant", **message}, *user("Why?")]}


def asked(*parts):
    return {"messages": user(*parts)}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "user", "content": "Hi", "images": [URL]}]}, "messages[0].images"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0].contents"),
        (asked(text("Hi", image_url={"url": URL})), "messages[0].content[0].image_url"),
        (asked(image_part(URL) | {"text": "Hi"}), "messages[0].content[0].text"),
        (said(audio={"id": "a"}), "messages[1].audio"),
        (said(tool_calls=[{"type": "custom", "custom": {}}]), "messages[1].tool_calls[0].type"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format.schema"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection"),
        ({"repetition_detection": {"max_size": 3}}, "repetition_detection"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        ({"enable_thinking": False}, "enable_thinking"),
        ({"max_new_tokens": 9}, "max_new_tokens"),
        ({"vllm_xargs": {"ngram_size": "30"}}, "vllm_xargs.ngram_size"),
        ({"vllm_xargs": {"ngram_size": 30, "window_size": 0}}, "vllm_xargs"),
        ({"ngram_ban": {"ngram_size": 0}}, "ngram_ban"),
        (asked({"type": "hologram"}), "messages[0].content[0]"),
    ],
)
def test_what_would_change_the_answer_is_refused(server, fields, param):
    assert refusal(server, CHAT, asked("Hi") | fields) == param


NOTES = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
ANSWER = {"role": "function", "name": "f", "content": "Fine"}
SAME_PROMPTS = [
    (asked(text("Hi", **NOTES), image_part(URL) | {"uuid": "a"}), asked("Hi", image_part(URL))),
    (asked(image_part(URL, "original")), asked(image_part(URL, "high"))),
    (said(content=[{"type": "refusal", "refusal": "No."}]), said(content="No.")),
    (said(content=None, refusal="No."), said(content="No.")),
    (said(content="A", annotations=[], parsed={"a": 1}, images=[]), said(content="A")),
    (said(content="A", reasoning_content="Hm", function_call=None), said(content="A")),
    (said(function_call=CALL), said(tool_calls=[{"id": "a", "index": 0, "function": CALL}])),
    ({"messages": [ANSWER]}, {"messages": [ANSWER | {"role": "tool"}]}),
    ({"stop": "", "functions": [], "function_call": "none", "max_tokens": -1}, {}),
    ({"thinking_token_budget": -1, "return_token_strs": False}, {}),
    ({"stream_options": {"chunk_include_usage": True}, "stop": [""]}, {}),
    ({"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}, {}),
    ({"response_format": {"type": None}, "media_io_kwargs": {"video": None, "image": {}}}, {}),
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, {}),
    ({"use_beam_search": False, "length_penalty": 1.0, "echo": False, "vllm_xargs": {}}, {}),
    ({"spaces_between_special_tokens": False, "documents": [], "structured_outputs": {}}, {}),
    ({"mm_processor_kwargs": {"do_image_splitting": None, "fps": []}}, {}),
]


def test_keys_that_ask_for_nothing_change_nothing(server):
    for pair in SAME_PROMPTS:
        replies = [server.http.post("/tokenize", json=asked("Hi") | fields) for fields in pair]
        assert [reply.status_code for reply in replies] == [200, 200], replies[0].text
        assert replies[0].json() == replies[1].json(), pair[0]


def test_a_response_takes_what_asks_for_nothing(server):
    def reply(**fields):
        fields |= {"max_output_tokens": 4, "temperature": 0}
        response = server.http.post(RESPONSES, json=fields)
        assert response.status_code == 200, response.text
        [message], usage = response.json()["output"], response.json()["usage"]
        return message["content"], usage["input_tokens"]

    parts = [
        {"type": "output_text", "text": "Well. ", "annotations": [], "logprobs": []},
        {"type": "refusal", "refusal": "No."},
    ]
    earlier = {"type": "message", "id": "m", "status": "completed", "phase": "final_answer"}
    items = [
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": None},
        {"role": "assistant", "content": parts, **earlier},
        *user({"type": "input_image", "image_url": URL, "detail": "original", "file_id": None}),
    ]
    assert reply(
        input=items,
        reasoning={"effort": None, "summary": "auto"},
        include=["reasoning.encrypted_content", "web_search_call.action.sources"],
        text={"format": {"type": "text"}, "verbosity": None},
        image={"context_compression": "auto"},
        context_management=[],
        max_tool_calls=3,
        top_logprobs=0,
    ) == reply(input=[{"role": "assistant", "content": "Well. No."}, *user(image_part(URL, None))])
    assert reply(instructions="Hi") == reply(input=[{"role": "system", "content": "Hi"}])


def test_a_whole_number_may_have_a_point(server):
    def reply(one):
        fields = {"prompt": [65 * one, 66 * one], "stop_token_ids": [3 * one], "top_k": 9 * one}
        fields |= dict.fromkeys(("n", "max_tokens", "min_tokens", "seed", "logprobs"), 2 * one)
        fields["media_io_kwargs"] = {"video": {"num_frames": 4 * one}}
        return server.http.post(COMPLETIONS, json=fields).json()["choices"]

    assert reply(1.0) == reply(1)
    assert refusal(server, COMPLETIONS, {"prompt": "a", "max_tokens": 1.5}) == "max_tokens"


def test_an_unknown_field_is_told_the_nearest_known_one(server):
    for path, fields, ending in [
        (CHAT, {"temprature": 1}, "did you mean temperature?"),
        (CHAT, {"maxTokens": 1}, "did you mean max_tokens?"),
        (CHAT, {"reasoning": {"efort": "low"}}, "did you mean effort?"),
        (COMPLETIONS, {"guided_choices": ["a"]}, "did you mean guided_choice?"),
        (RESPONSES, {"instruction": "a"}, "did you mean instructions?"),
        (CHAT, {"length_penalty": 2}, "is not supported"),
        (CHAT, {"stpo": "a"}, "did you mean stop?"),
        (CHAT, {"Top-P": 1}, "did you mean top_p?"),
    ]:
        reply = server.http.post(path, json=REQUESTS[path] | fields)
        assert reply.json()["error"]["message"].endswith(ending)


def test_the_best_of_as_many_as_are_returned_is_all_of_them(server):
    fields = {"prompt": "a", "max_tokens": 1, "n": 2, "best_of": 2}
    assert len(server.http.post(COMPLETIONS, json=fields).json()["choices"]) == 2
    assert refusal(server, COMPLETIONS, fields | {"best_of": 3}) == "best_of"


def test_a_schema_is_enforced_as_far_as_it_can_be_unless_strict(server):
    seven = {"type": "array", "items": {"const": 7}, "minItems": 1, "maxItems": 1}
    schema = {"type": "object", "properties": {"a": seven | {"uniqueItems": True}}}
    schema |= {"required": ["a"], "additionalProperties": False}
    loose = {"type": "json_schema", "json_schema": {"schema": schema}}
    for form in (loose, {"type": "json_object", "schema": schema}):
        reply = server.http.post(CHAT, json=asked("Hi") | {"response_format": form}).json()
        assert reply["choices"][0]["message"]["content"] == '{"a": [7]}'
    strict = {"schema": schema, "strict": True}
    place = "schema.properties.a.uniqueItems"
    fields = asked("Hi") | {"response_format": loose | {"json_schema": strict}}
    assert refusal(server, CHAT, fields) == f"response_format.json_schema.{place}"
    fields = {"input": "Hi", "text": {"format": {"type": "json_schema", **strict}}}
    assert refusal(server, RESPONSES, fields) == f"text.format.{place}"


def test_a_loop_of_special_tokens_is_shown_and_ended(server):
    fields = asked("Hi") | {"logit_bias": {"257": 100}, "skip_special_tokens": False}
    fields["repetition_detection"] = {"max_pattern_size": 1, "min_count": 3}
    [choice] = server.http.post(CHAT, json=fields).json()["choices"]
    assert choice["message"]["content"] == "<|im_start|>" * 3
    assert choice["finish_reason"] == "repetition"


def test_a_request_keeps_the_id_that_it_is_given_even_if_another_has_it(server):
    def ids(header=None, **fields):
        headers = {} if header is None else {"X-Request-Id": header}
        reply = server.http.post(CHAT, json=asked("Hi") | one_token(CHAT) | fields, headers=headers)
        return reply.json()["id"], reply.headers["x-request-id"]

    endless = asked("Hi") | {"request_id": "job:7", "stream": True, "ignore_eos": True}
    with server.http.stream("POST", CHAT, json=endless):
        assert ids(request_id="job:7") == ("chatcmpl-job:7", "job:7")
    assert ids("trace-1", request_id="job:7") == ("chatcmpl-trace-1", "trace-1")
    assert len(ids("x" * 300)[1]) == len(ids(request_id="")[1]) == 32
    assert refusal(server, CHAT, asked("Hi") | {"request_id": "a\nb"}) == "request_id"
    assert "job:7 POST" in server.log()


def test_an_overflow_has_the_code_and_the_words_that_clients_look_for(server):
    for path, fields in [
        (CHAT, asked("a" * 5000)),
        (CHAT, asked("Hi") | {"max_completion_tokens": 5000}),
        (COMPLETIONS, {"prompt": [1] * 5000}),
        (RESPONSES, {"input": "a" * 500_000}),
    ]:
        reply = server.http.post(path, json=fields)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
        assert "this model's maximum context length is 4096 tokens" in error["message"]
        assert "prompt is too long" in error["message"]


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_prediction_is_counted_and_changes_nothing(server, in_parts):
    letters = {"allowed_token_ids": [*range(64, 90)], "temperature": 5, "seed": 1}
    request = {"messages": user("Hi"), "max_tokens": 60, **letters}
    [expected] = server.http.post(CHAT, json=request).json()["choices"]
    halves = [expected["message"]["content"][:30], "?" + expected["message"]["content"][31:]]
    content = [{"type": "text", "text": each} for each in halves] if in_parts else "".join(halves)
    before, request["prediction"] = server.metrics(), {"type": "content", "content": content}
    reply = server.http.post(CHAT, json=request).json()
    counts = reply["usage"]["completion_tokens_details"]
    assert reply["choices"] == [expected] and reply["usage"]["completion_tokens"] == 60
    assert counts["accepted_prediction_tokens"] > 30 and counts["rejected_prediction_tokens"]
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert 0 < grown["drafts_total"] < grown["accepted_tokens_total"] < grown["draft_tokens_total"]
