"""Disconnects, early refusals, admission, ids and logs, on both protocols and both workers."""

from contextlib import ExitStack

import h2.events
import httpx2
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part
from tests.frontends.faulty import SLOW
from tests.frontends.wire import PATH, Http1, Http2, Http2Reset, body

ENDLESS = {"seed": SLOW, "max_tokens": 4000}  # over a minute


@pytest.mark.parametrize("protocol", [Http1, Http2, Http2Reset])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["upload", "fetch", "generate"])
def test_a_disconnect_stops_the_request(server, origin, protocol, stream, phase):
    before, lines = server.metrics(), server.log().count("disconnected")
    content = [image_part(origin.hang())] if phase == "fetch" else "Hi"
    with protocol(server, body(content, stream=stream, **ENDLESS)) as request:
        request.upload(10 if phase == "upload" else None)
        if phase == "fetch":
            server.wait_until(lambda: origin.requests)
        elif phase == "generate":
            server.wait_until(lambda: server.metrics()["requests_running"])
        request.hang_up()
        server.wait_until(lambda: server.log().count("disconnected") > lines)
        server.wait_until_idle()
    server.wait_until(lambda: origin.hangups == (phase == "fetch"), 10)
    aborted, after = 'requests_total{outcome="abort"}', server.metrics()
    assert after.get(aborted, 0) - before.get(aborted, 0) == (phase != "upload")


@pytest.mark.parametrize("protocol", [Http1, Http2])
@pytest.mark.parametrize(
    ("path", "data", "status"),
    [
        ("/nowhere", bytes(2**20), 404),
        ("/health", bytes(2**20), 405),
        (PATH, bytes(5 * 2**20), 413),
        (PATH, b"[" * 2**20, 400),
    ],
    ids=range(4),
)
def test_a_refusal_during_the_upload_ends_no_worker(server, protocol, path, data, status):
    with protocol(server, data, path) as request:
        assert request.upload(1000).status() == status
        request.upload()
        if protocol is Http2:
            request.wait_for(h2.events.StreamEnded)


def test_a_connection_is_reused_after_a_reply_or_a_refusal(server):
    responses = [server.http.post(path, json=body()) for path in (PATH, "/nowhere", PATH)]
    assert [response.status_code for response in responses] == [200, 404, 200]
    assert len({id(response.extensions["network_stream"]) for response in responses}) == 1
    assert responses[1].json()["error"]["message"] == "Not Found"


@pytest.mark.parametrize("stream", [False, True])
def test_http2_replies(server, stream):
    with httpx2.Client(http1=False, http2=True, headers=server.headers, trust_env=False) as client:
        response = client.post(server.url + PATH, json=body(stream=stream))
    assert (response.http_version, response.status_code) == ("HTTP/2", 200)
    assert '"finish_reason":"length"' in response.text


def test_past_the_admission_limit(server):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(Http1(server, body(**ENDLESS))).upload()
        server.wait_until(lambda: server.metrics()["requests_running"] == 4)
        response = server.http.post(PATH, json=body())
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("header", [None, "Bearer wrong", "sesame", b"Bearer s\xe9same"])
def test_the_key_guards_all_but_the_health_routes(server, header):
    headers = {"authorization": header} if header else {}
    with httpx2.Client(base_url=server.url, headers=headers, trust_env=False) as client:
        paths = ("/health", "/live", "/metrics", "/v1/models", PATH, "/nowhere")
        assert [client.get(path).status_code for path in paths] == [200, 200, 401, 401, 401, 401]


def test_each_request_has_an_id_and_one_log_line_without_its_content(server):
    url = data_uri(draw_image(7, 64, 48))
    for content in ([image_part(url), {"type": "text", "text": "PRIVATE"}], [{"type": "PRIVATE"}]):
        response = server.http.post(PATH, json=body(content))
        id_ = response.headers["x-request-id"]
        server.wait_until(lambda id_=id_: id_ in server.log())
        [line] = [line for line in server.log().splitlines() if id_ in line]
        assert f" {response.status_code} " in line
    assert "PRIVATE" not in server.log()
    assert url[-200:-150] not in server.log()


def test_metrics(server):
    before = server.metrics()
    server.http.post(PATH, json=body([image_part(data_uri(draw_image(8, 64, 48)))]))
    server.wait_until_idle()
    after = server.metrics()
    stages = ("fetch", "inspect", "wait", "preprocess", "encode")
    expected = {f'media_stage_seconds_count{{stage="{stage}"}}': 1 for stage in stages} | {
        "encoder_tiles_total": 1,
        "generated_tokens_total": 8,
        "time_to_first_token_seconds_count": 1,
        "inter_token_seconds_count": 7,
        "queue_seconds_count": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["event_loop_lag_seconds_count"] > 0
