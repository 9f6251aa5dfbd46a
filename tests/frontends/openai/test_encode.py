"""Tests `/v1/media/encode` on a server that only encodes, for one that generates."""

import base64

import pytest
import safetensors.numpy

from bench.harness.inputs import data_uri, draw_image, image_part
from bench.harness.server import Server, foveal
from tests.frontends.openai.sdk import refusal
from tests.frontends.wire import PATH, body

ENCODE = "/v1/media/encode"
IMAGE = image_part(data_uri(draw_image(81, 128, 96)), "high")


@pytest.fixture(scope="package")
def encoder(tiny_vlm):
    with Server(foveal(), {"model": tiny_vlm, "encode_only": True}) as server:
        yield server.wait_until_ready()


def test_embeddings_from_one_server_give_the_same_answer_on_another(encoder, server):
    response = encoder.http.post(ENCODE, json={"input": IMAGE})
    assert response.headers["content-type"] == "application/octet-stream"
    part = {"type": "image_embeds", "image_embeds": base64.b64encode(response.content).decode()}
    before = server.metrics()["encoder_tiles_total"]
    embedded = server.http.post(PATH, json=body([part])).json()
    server.wait_until_idle()
    assert server.metrics()["encoder_tiles_total"] == before
    raw = server.http.post(PATH, json=body([IMAGE])).json()
    assert embedded["choices"] == raw["choices"]
    assert embedded["usage"]["prompt_tokens"] == raw["usage"]["prompt_tokens"]


def test_the_reply_is_safetensors_and_follows_the_options(encoder):
    def rows(**options):
        response = encoder.http.post(ENCODE, json={"input": IMAGE, **options})
        return len(safetensors.numpy.load(response.content)["embeddings"])

    assert (rows(), rows(mm_processor_kwargs={"do_image_splitting": False})) == (13 * 9, 9)


def test_a_mistake_is_named(encoder):
    assert refusal(encoder, ENCODE, {}) == "input"
    assert refusal(encoder, ENCODE, {"input": image_part("data:,")}) == "input"
    assert refusal(encoder, ENCODE, {"input": {"type": 1}}) == "input.type"
    assert refusal(encoder, ENCODE, {"input": IMAGE, "dimensions": 8}) == "dimensions"
    assert encoder.http.post(ENCODE, json={"input": IMAGE, "model": "other"}).status_code == 404
    response = encoder.http.post(PATH, json=body())
    assert response.status_code == 400
    assert "encode_only" in response.json()["error"]["message"]
