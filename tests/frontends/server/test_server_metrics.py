"""What an operator sees of requests: their counts and their lines in the log."""

import pytest

from bench.harness.server import Server
from tests.frontends.conftest import SETTINGS
from tests.frontends.wire import PATH, body


@pytest.fixture
def running(shared_server):
    return shared_server(Server, "asyncio", SETTINGS)


def image(url):
    return body([{"type": "image_url", "image_url": {"url": url}}])


def test_every_reply_is_counted_by_its_route_and_status(server):
    before = server.metrics()
    answered = server.http.post(PATH, json=body())
    server.http.post(PATH, content=b"{")
    server.http.post(PATH, headers={"authorization": ""})
    server.http.post(PATH, headers={"origin": "https://other.example"})
    server.http.get("/v1/models/any/name")
    server.http.get("/no/such/path")
    expected = {
        **{f'replies_total{{route="{PATH}",status="{s}"}}': 1 for s in (200, 400, 401, 403)},
        'replies_total{route="/v1/models/{name:path}",status="404"}': 1,
        'replies_total{route="other",status="404"}': 1,
        f'reply_seconds_count{{route="{PATH}"}}': 4,
        f'request_bytes_sum{{route="{PATH}"}}': len(answered.request.content) + 1,
        "request_seconds_count": 1,
        "request_prompt_tokens_sum": answered.json()["usage"]["prompt_tokens"],
        "request_generated_tokens_sum": 8,
    }

    def added():
        after = server.metrics()
        return {name: after.get(name, 0) - before.get(name, 0) for name in expected}

    server.wait_until(lambda: all(added().values()), 10)  # each is counted after it is sent
    assert added() == expected
    text = server.http.get("/metrics").text
    assert 'foveal_model_info{model_name="tiny"' in text and "vllm:" not in text
    [resident] = [line for line in text.splitlines() if line.startswith("process_resident")]
    assert float(resident.split()[1]) == pytest.approx(server.worker().memory_info().rss, rel=0.2)


@pytest.mark.parametrize(
    ("request_", "logged"),
    [
        (body(max_tokens=0), "InvalidRequestError: max_tokens: Expected `int` >= 1"),
        (body(model='it\'s "hidden"' * 20), "UnknownModelError: model: this server has ..., not"),
        (body([{"type": "hidden"}]), "messages[0].content[0]: unknown part type ...; the types"),
        (body(regex="(hidden"), "regex: it cannot be followed"),
        (body(grammar="start: hidden"), "grammar: it cannot be followed"),
        (body(**{"x\nhidden words": 1, "temprature": "hidden"}), "Error: temprature: "),
        (image("http://hidden.invalid/hidden"), "the host ... is not in allowed_media_domains"),
        (image("hidden://hidden"), "...:// URLs are not supported"),
    ],
)
def test_a_refusals_line_gives_its_field_and_cause_but_no_content(server, request_, logged):
    id_ = server.http.post(PATH, json=request_).headers["x-request-id"]
    server.wait_until(lambda: id_ in server.log())
    [line] = [line for line in server.log().splitlines() if id_ in line]
    assert logged in line and "hidden" not in server.log()
