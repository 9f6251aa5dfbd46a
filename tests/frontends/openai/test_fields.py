"""A wrong value anywhere in a request is the caller's mistake, never the server's."""

import pytest

from bench.inputs import data_uri, image_part, picture

JUNK = (None, True, -1, 10**30, "x", [], [[1]], {}, {"type": []})
URL = data_uri(picture(71, 32, 32))
FUNCTION = {"name": "f", "strict": True, "parameters": {"properties": {}}}
CALL = {"name": "f", "arguments": "{}"}
REQUESTS = {
    "/v1/chat/completions": {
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
        "seed": 1,
        "n": 2,
    },
    "/v1/completions": {"prompt": [[1], "a"], "logprobs": 1, "echo": False, "suffix": ""},
    "/v1/responses": {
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


def spoiled(value):
    """Copies of `value`, each with junk in one place."""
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
    short = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 1}
    assert server.http.post(path, json=REQUESTS[path] | short).status_code == 200
    for request in spoiled(REQUESTS[path]):
        response = server.http.post(path, json=request | short)
        assert response.status_code in (200, 400), request
