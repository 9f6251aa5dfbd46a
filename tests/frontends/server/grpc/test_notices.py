"""Every protocol says what was scaled down to fit, and which keywords of a schema are ignored."""

import queue
from urllib.parse import unquote

import numpy as np
import pytest
import tritonclient.grpc
from smg_grpc_proto import vllm_engine_pb2

from bench.harness.inputs import image_part, user
from tests.frontends.peers import pb, png
from tests.frontends.wire import PATH

COUNT = 30  # of images, which then do not fit the context
URL = png(1)
PARTS = [image_part(URL, "high")] * COUNT
PROMPT = f"<|im_start|>user: {'<image>' * COUNT}<end_of_utterance>\nassistant:"
BLOCK = {"type": "image", "source": {"type": "url", "url": URL}}
TURN = {"messages": [{"role": "user", "content": [BLOCK] * COUNT}], "max_tokens": 1}
ITEM = {"role": "user", "content": [{"type": "input_image", "image_url": URL}] * COUNT}
TRITON = {"text_input": "?", "image_url": [URL] * COUNT, "sampling_param_max_tokens": 1}
CHAT = {"messages": user(*PARTS), "max_tokens": 1}


def test_every_http_route_names_the_parts_at_the_same_size(server):
    before = server.metrics()["scaled_media_total"]
    for path, body, first in [
        (PATH, CHAT, "messages[0].content[0]"),
        (PATH, CHAT | {"stream": True, "max_tokens": 50}, "messages[0].content[0]"),
        ("/tokenize", CHAT, "messages[0].content[0]"),
        ("/v1/messages", TURN, "messages[0].content[0]"),
        ("/v1/messages/count_tokens", TURN, "messages[0].content[0]"),
        ("/v1/responses", {"input": [ITEM], "max_output_tokens": 1}, "input[0].content[0]"),
        ("/v1/embeddings", {"messages": user(*PARTS)}, "messages[0].content[0]"),
        ("/rerank", {"query": "?", "documents": [{"content": PARTS}]}, "documents[0].content[0]"),
        ("/v2/models/tiny/generate", TRITON, "image_url[0]"),
        ("/v2/models/tiny/generate_stream", TRITON, "image_url[0]"),
    ]:
        response = server.http.post(path, json=body).raise_for_status()
        assert response.headers["x-scaled-media"].startswith(f"{first}=96x96, "), path
    assert server.metrics()["scaled_media_total"] == before + 8 * COUNT
    assert "Scaled down to fit: messages[0].content[0] to 96x96" in server.log()
    fitting = server.http.post(PATH, json=CHAT | {"messages": user(PARTS[0])})
    assert "x-scaled-media" not in fitting.raise_for_status().headers


def test_grpc_names_them_in_a_trailer(server, tokenizer):
    smg = vllm_engine_pb2.GenerateRequest(
        tokenized={"input_ids": tokenizer.encode(PROMPT)},
        media_refs={"items": [{"modality": "IMAGE", "url": URL}] * COUNT},
        sampling_params={"max_tokens": 1},
    )
    media = [{"modality": "MODALITY_IMAGE", "data_uri": URL}] * COUNT
    openengine = pb.GenerateRequest(prompt=PROMPT, media=media, stopping={"max_tokens": 1})
    for call in (server.smg("Generate", smg), server.generate(openengine)):
        list(call)
        assert dict(call.trailing_metadata())["x-scaled-media"].startswith("media[0]=96x96, ")


def test_a_triton_stream_names_them_in_each_response(server):
    inputs = []
    for name in ("text_input", "image_url"):
        values = np.array(TRITON[name], object, ndmin=1)
        tensor = tritonclient.grpc.InferInput(name, values.shape, "BYTES")
        inputs.append(tensor.set_data_from_numpy(values))
    results = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: results.put(result), headers=server.headers)
        client.async_stream_infer("tiny", inputs)
        parameters = results.get(timeout=60).get_response().parameters
    assert parameters["x-scaled-media"].string_param.startswith("image_url[0]=96x96, ")


def ignored(server, path, body):
    response = server.http.post(path, json={"max_tokens": 1} | body).raise_for_status()
    header = response.headers.get("x-ignored-fields")
    return header and list(map(unquote, header.split(", ")))


@pytest.mark.parametrize("running", ["asyncio"], indirect=True)
def test_a_keyword_that_is_not_enforced_is_named(server):
    def about(properties):
        schema = {"type": "object", "properties": properties}
        return {
            "messages": user("Hi"),
            "response_format": {"type": "json_object", "schema": schema},
        }

    unique = {"type": "array", "uniqueItems": True}
    place = "response_format.schema.properties"
    overlapping = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    disjoint = {"oneOf": [{"type": "integer"}, {"type": "string"}]}
    assert ignored(server, PATH, about({"a": disjoint})) is None
    assert ignored(server, PATH, about({"é,\r\n": unique, "b": overlapping})) == [
        f"{place}.é,\r\n.uniqueItems",
        f"{place}.b.oneOf",
    ]
    *named, rest = ignored(server, PATH, about({f"key{n}": unique for n in range(200)}))
    assert rest == f"+{200 - len(named)} more"

    schema = {"type": "object", "properties": {"a": unique}}
    tools = [{"name": name, "input_schema": schema} for name in "fg"]
    turn = {"messages": user("Hi"), "tools": tools, "tool_choice": {"type": "any"}}
    assert ignored(server, "/v1/messages", turn) == [
        f"tools[{n}].input_schema.properties.a.uniqueItems" for n in range(2)
    ]
