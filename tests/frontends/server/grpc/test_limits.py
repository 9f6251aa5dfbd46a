"""Clients that stall, crowd or never read, on both ports and both workers."""

import socket
from contextlib import ExitStack, suppress

import grpc
import h2.events
import pytest
from smg_grpc_proto import vllm_engine_pb2 as smg

from bench.harness.inputs import data_uri, draw_image, image_part
from engine import InvalidRequestError
from frontends._server.grpc.message_size import parsed_bytes
from tests.frontends.conftest import SETTINGS
from tests.frontends.peers import Worker, failure, pb
from tests.frontends.wire import PATH, Http1, Http2, body

MIB = 2**20
LIMITS = {"media_memory_bytes": "64MiB", "max_body_bytes": "8MiB", "max_json_elements": 10**6}
LIMITS |= {"max_connections": 16, "client_timeout": 2, "max_requests": 16}
LONG = {"max_tokens": 300, "logprobs": True, "top_logprobs": 20}  # some 400 KB for each choice


@pytest.fixture(params=["asyncio", "trio"])
def running(request, shared_server):
    return shared_server(Limited, request.param, SETTINGS | LIMITS)


class Limited(Worker):
    def held(self):
        return self.metrics()["media_bytes_held"]

    def small_request(self):
        content = [image_part(data_uri(draw_image(1, 64, 48)))]
        return self.http.post(PATH, json=body(content)).status_code


def test_a_body_counts_as_parsed_and_leaves_room_for_a_small_one(server, origin):
    def heavy(count):
        return body([image_part(origin.hang()) | {"cache_control": {"a": [{}] * count}}])

    with Http1(server, heavy(100_000)).upload():
        server.wait_until(lambda: origin.requests)
        assert server.held() > 100_000 * 72  # of 400 KB on the wire
        assert server.http.post(PATH, json=heavy(100_000)).status_code == 429
        assert server.small_request() == 200
    response = server.http.post(PATH, json=heavy(400_000))
    assert (response.status_code, "media_memory_bytes" in response.text) == (413, True)
    server.wait_until(lambda: not server.held())


def test_unfinished_uploads_leave_room_for_a_small_request(server):
    with ExitStack() as stack:
        uploads = [stack.enter_context(Http1(server, b" " * 8 * MIB)) for _ in range(10)]
        for upload in uploads:
            upload.upload(8 * MIB - 2**16)
        assert server.small_request() == 200
        assert {upload.status() for upload in uploads} == {408, 429}


def test_a_dripping_upload_is_ended(server):
    with Http1(server, b" " * MIB) as first, Http2(server, b" " * MIB) as second:
        server.wait_until(server.held)
        server.wait_until(lambda: first.upload(1) and second.upload(1) and not server.held(), 30)
        assert (first.status(), second.status()) == (408, 408)
        second.wait_for(h2.events.StreamEnded)
        second.upload(100_000)  # over a window, for a stream that hypercorn has forgotten


def test_http_clients_that_never_read_are_dropped(server):
    dropped = server.log().count("disconnected")
    with ExitStack() as stack:
        unread = stack.enter_context(Http1(server, body(n=14, stream=True, **LONG)))
        unread.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        unread.upload()
        no_window = stack.enter_context(Http2(server, body(**LONG))).upload()
        silent = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        silent.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert no_window.wait_for(h2.events.StreamReset).stream_id == 1
        while silent.recv(4096):
            pass
        server.wait_until(lambda: server.log().count("disconnected") > dropped, 30)


def test_past_the_limit_on_connections_only_health_checks_are_answered(server):
    def connect():
        return stack.enter_context(Http1(server, b"", "/nowhere"))

    with ExitStack() as stack:
        assert server.http.get("/v1/models").status_code == 200  # it has its place already
        statuses = [connect().status() for _ in range(16)]
        assert statuses == [404] * 15 + [429]
        idle = [socket.create_connection(("127.0.0.1", server.port), 3) for _ in range(17)]
        stack.callback(lambda: [each.close() for each in idle])
        with suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""  # it has made way, well before the idle timeout
        assert stack.enter_context(Http1(server, b"", "/live")).status() == 405
    with ExitStack() as stack:
        server.wait_until(lambda: connect().status() == 404)


def test_a_call_that_is_never_read_is_ended(server):
    given = pb.GenerateRequest(prompt="Hi", stopping={"max_tokens": 300, "ignore_eos": True})
    given.response.return_output_logprobs, given.response.output_candidates.top_n = True, 20
    small_window = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
    dropped = server.log().count("disconnected")
    with grpc.insecure_channel(server.address, small_window.items()) as channel:
        call = channel.unary_stream("/openengine.v1.Inference/Generate")
        stream = call(given.SerializeToString(), **server.keyed)
        server.wait_until(lambda: server.log().count("disconnected") > dropped, 30)
        assert failure(lambda: stream) == (
            "DEADLINE_EXCEEDED",
            "the reply was not read (client_timeout)",
        )


def test_a_message_counts_as_parsed(server):
    ids = smg.GenerateRequest(tokenized={"input_ids": [1] * 2 * MIB})
    assert "media_memory_bytes" in failure(lambda: server.smg("Generate", ids))[1]


def test_the_gauge_goes_into_nested_messages_but_not_into_text():
    def measure(**fields):
        return parsed_bytes(smg.GenerateRequest(**fields).SerializeToString(), kind)

    kind = smg.GenerateRequest
    assert measure(tokenized={"original_text": "\x0a\x00" * MIB}) < 2 * MIB + 1000
    with pytest.raises(InvalidRequestError, match="over 250,000 fields"):
        measure(mm_inputs={"mm_placeholders": [{}] * 250_000})
    assert parsed_bytes(b"\x12" + b"\xff" * 30, kind) < 2000  # damaged, which the parser will say
