"""A stream is pinged while its request loads, waits or thinks unseen."""

import json

import anthropic
import httpx2
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.server import Server, hypercorn
from tests.frontends.faulty import SLOW
from tests.frontends.openai.sdk import connect
from tests.frontends.wire import PATH, body

ROUTES = {
    PATH: (body(stream=True), ": ping", "data: [DONE]"),
    "/v1/completions": ({"prompt": "a", "stream": True}, ": ping", "data: [DONE]"),
    "/v1/responses": (
        {"input": "Hi", "stream": True, "max_output_tokens": 2, "ignore_eos": True},
        "event: response.in_progress",
        'data: {"type":"response.incomplete"',
    ),
    "/v1/messages": (body(stream=True), "event: ping", 'data: {"type":"message_stop"'),
    "/v2/models/tiny/generate_stream": ({"text_input": "a"}, ": ping", 'data: {"model_name"'),
}


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def server(request, tiny_vlm):
    settings = {"model": tiny_vlm, "served_model_name": "tiny", "max_num_seqs": 1}
    settings |= {"fetch_timeout": 0.3, "test_ping_seconds": 0.02}
    with Server(hypercorn(request.param, "tests.frontends.faulty:app"), settings) as server:
        yield server.wait_until_ready()


def occupying(server):
    """Returns a stream that holds the only slot until it is closed."""
    return server.http.stream("POST", PATH, json=body(stream=True, seed=SLOW, max_tokens=4000))


@pytest.mark.parametrize("path", ROUTES)
def test_a_request_that_waits_is_pinged_and_then_answered(server, path):
    request, ping, last = ROUTES[path]
    with occupying(server) as other, server.http.stream("POST", path, json=request) as waiting:
        lines = filter(None, waiting.iter_lines())
        pings = 0
        while pings < 4:
            pings += next(lines) == ping
        other.close()
        rest = [line for line in lines if line != ping]
    assert rest[-1].startswith(last)


def test_the_official_clients_pass_over_pings(server):
    options = {"base_url": server.url, "api_key": "unused"}
    claude = anthropic.Anthropic(http_client=httpx2.Client(trust_env=False), **options)
    with connect(server) as client, claude, occupying(server) as other:
        short = {"model": "tiny", "extra_body": {"regex": "abc"}}
        with (
            client.responses.stream(input="Hi", **short) as response,
            claude.messages.stream(messages=user("Hi"), max_tokens=9, **short) as message,
        ):
            events = [next(response) for _ in range(5)]
            other.close()
            events += response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert response.get_final_response().output_text == "abc"
            assert message.get_final_text() == "abc"


@pytest.mark.parametrize("fails", [False, True])
def test_a_reply_opens_early_if_loading_outlasts_any_download(server, tmp_path, fails):
    gate = tmp_path / "gate"
    messages = user(*[image_part(data_uri(draw_image(1, 128, 96)), "high")] * 30)
    request = body(messages=messages, stream=True, cache_salt=f"wait for {gate}")
    request["max_tokens"] = 4000 if fails else 1
    with server.http.stream("POST", PATH, json=request) as response:
        lines = filter(None, response.iter_lines())
        assert (response.status_code, next(lines)) == (200, ": ping")
        gate.touch()
        first, *_, last = [line for line in lines if line != ": ping"]
    assert last == "data: [DONE]"
    if fails:
        assert json.loads(first[6:])["error"]["param"] == "max_tokens"
    else:
        assert first.startswith(": x-scaled-media: messages[0].content[0]=")
