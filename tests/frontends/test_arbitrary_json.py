"""Whatever JSON a route gets, it answers or refuses, and the server goes on."""

import random

import pytest

from bench.harness.inputs import image_part, video_uri
from bench.harness.server import Server, foveal
from engine import SamplingParams
from frontends._app.http_app import ROUTES
from tests import arbitrary
from tests.engine.templates import QWEN
from tests.frontends.peers import png

ROUNDS = arbitrary.ROUNDS
URL = png(1, (32, 32))
TEXT = {"type": "text", "text": "Hi"}
SCHEMA = arbitrary.SCHEMA
FUNCTION = {"name": "f", "description": "It", "parameters": SCHEMA, "strict": False}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
VIDEO = {"type": "video_url", "video_url": {"url": video_uri(1)}, "fps": 1}
MEDIA = {"mm_processor_kwargs": {"max_pixels": 4096}, "media_io_kwargs": {"video": {"fps": 1}}}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT, image_part(URL)]},
        {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "required",
    "chat_template_kwargs": {"enable_thinking": False, "greeting": "Hi"},
}
FORMED = {
    "messages": [{"role": "user", "content": [VIDEO, {"type": "video", "video": [URL, URL]}]}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    **MEDIA,
}
PLAIN = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "stream": True}
COMPLETION = {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 1}}
BLOCK = {"type": "image", "source": {"type": "url", "url": URL}}
DOCUMENT = {"type": "document", "title": "A", "source": {"type": "text", "data": "a"}}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [TEXT], "is_error": False}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT, BLOCK, DOCUMENT]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
        {"role": "user", "content": [RESULT, ADDITION]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
CUSTOM = {"type": "custom", "name": "p", "format": {"type": "text"}, "defer_loading": True}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
        {"type": "reasoning", "summary": [{"text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
        {"type": "custom_tool_call", "call_id": "d", "name": "p", "input": "a"},
        {"type": "tool_search_output", "call_id": "d", "tools": [CUSTOM]},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "custom", "name": "p"}],
    },
    "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}},
}
RERANK = {"query": {"content": [TEXT, image_part(URL)]}, "documents": ["a", {"text": "b"}]}
TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Hi"]}
GENERATE = {"text_input": "Hi", "image_url": [URL], "parameters": {"sampling_param_seed": 1}}
SHORTENED = {"truncation": "auto", "keep_last_images": 1}
VALID = {
    "/v1/chat/completions": [
        CHAT,
        FORMED,
        PLAIN,
        {"messages": CHAT["messages"], "max_tokens": 2, **SHORTENED},
    ],
    "/v1/completions": [COMPLETION, {"prompt": "a", "structured_outputs": {"choice": ["a"]}}],
    "/v1/responses/input_tokens": [RESPONSES],
    "/v1/responses": [RESPONSES, {"input": "Hi", "stream": True}, {**RESPONSES, **SHORTENED}],
    "/v1/messages": [MESSAGES],
    "/v1/messages/count_tokens": [MESSAGES],
    "/v1/embeddings": [{"input": ["a", [1]], "dimensions": 4}, {"messages": CHAT["messages"]}],
    "/v1/rerank": [RERANK],
    "/v2/rerank": [RERANK],
    "/rerank": [RERANK],
    "/tokenize": [CHAT, {"prompt": "a"}],
    "/playground/markdown": [{"text": "# Hi"}],
    "/detokenize": [{"tokens": [1, 2]}],
    "/v1/media/encode": [{"input": VIDEO, **MEDIA}],
    "/v2/repository/index": [{"ready": True}],
    "/v2/models/{model:path}/infer": [{"inputs": [TENSOR], "outputs": [{"name": "text_output"}]}],
    "/v2/models/{model:path}/generate": [GENERATE],
    "/v2/models/{model:path}/generate_stream": [GENERATE | {"streaming": True}],
}
OTHER_FIELDS = [
    *("n", "stream", "stream_options", "echo", "best_of", "top_logprobs", "priority", "model"),
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "cache_salt", "detail"),
    *("continue_final_message", "add_generation_prompt", "reasoning_effort", "instruction"),
    *("guided_json", "guided_regex", "guided_choice", "functions", "function_call", "request_id"),
    *("top_n", "encoding_format", "pages", "size", "num_frames", "sampling_param_top_k"),
]


@pytest.fixture(scope="module")
def server(checkpoint):
    settings = {
        "model": checkpoint("qwen3_vl"),
        "served_model_name": "tiny",
        "chat_template": QWEN.replace("image_pad", "' + p.type + '_pad"),
        "override_generation_config": '{"max_new_tokens": 3}',
        "allowed_media_domains": "127.0.0.1",
    }
    with Server(foveal(), settings) as server:
        yield server.wait_until_ready()


def test_each_route_that_takes_a_body_is_tried():
    posted = {route.path for route in ROUTES if "POST" in route.methods}
    # These are off by default. Turned on, they would look an arbitrary path up on the hub.
    posted -= {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
    # These refuse every request unread.
    posted -= {"/v1/responses/compact", "/v1/responses/{response_id:path}/cancel"}
    assert posted - VALID.keys() == {"/ping", "/v1/files", "/v2/{rest:path}"}


@pytest.mark.parametrize("route", VALID)
def test_arbitrary_json_gets_a_reply_or_a_refusal(server, route):
    rng = random.Random(route)
    path = route.replace("{model:path}", "tiny")
    for valid in VALID[route]:
        assert server.http.post(path, json=valid).status_code == 200
        own = [key for node in arbitrary.containers(valid) if type(node) is dict for key in node]
        keys = [*dict.fromkeys(own), *SamplingParams.__struct_fields__, *OTHER_FIELDS]
        bodies = [arbitrary.mutated(rng, valid, keys + arbitrary.KEYWORDS) for _ in range(ROUNDS)]
        bodies += [arbitrary.value(rng, keys, depth=4) for _ in range(ROUNDS // 10)]
        for body in bodies:
            response = server.http.post(path, json=body)
            assert response.status_code in (200, 400, 404), (body, server.log()[-2500:])
            assert "internal error" not in response.text, (body, server.log()[-2500:])
    server.wait_until_idle()
    assert server.http.get("/health").status_code == 200
    assert "Traceback" not in server.log()
