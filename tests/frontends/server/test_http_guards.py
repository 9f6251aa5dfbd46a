"""Malformed input ends only its own connection, on both workers."""

import socket
from contextlib import ExitStack, suppress
from random import Random

import pytest

from tests.frontends.conftest import SETTINGS
from tests.frontends.faulty import SLOW
from tests.frontends.peers import Worker
from tests.frontends.server import malformed
from tests.frontends.wire import Http1, Http2, body

MAX_CONNECTIONS = 32
WARNING = "A connection was closed after a protocol error"


class Small(Worker):
    """It has so few places for connections that a test can count them."""

    def connect(self, data):
        client = socket.create_connection(("127.0.0.1", self.port), 30)
        with suppress(ConnectionError):
            client.sendall(data)
        return client

    def has_every_place_free(self):
        assert self.http.get("/v1/models").status_code == 200  # this client keeps one place
        with ExitStack() as stack:
            requests = (Http1(self, b"", "/nowhere") for _ in range(MAX_CONNECTIONS - 1))
            return all(stack.enter_context(each).status() == 404 for each in requests)


@pytest.fixture(params=["asyncio", "trio"])
def running(request, shared_server):
    settings = SETTINGS | {"api_key": "", "max_connections": MAX_CONNECTIONS}
    return shared_server(Small, request.param, settings)


def test_an_error_in_the_protocols_code_ends_only_its_connection(server):
    with Http1(server, body()) as first, Http2(server, body()) as second:
        for data in malformed.FATAL:
            with server.connect(data) as client, suppress(ConnectionResetError):
                while client.recv(65536):
                    pass
        assert (first.upload().status(), second.upload().status()) == (200, 200)
    assert 1 <= server.log().count(WARNING) < len(malformed.FATAL)


def test_arbitrary_input_ends_no_worker_and_keeps_no_place(server):
    random = Random(0)
    for _ in range(80):
        assert server.http.get("/v1/models").status_code == 200
        with ExitStack() as stack:
            stack.enter_context(server.connect(random.choice(malformed.AWKWARD)))
            for _ in range(10):
                client = stack.enter_context(server.connect(malformed.arbitrary(random)))
                if random.random() < 0.2:  # before the server can answer
                    client.close()
            assert server.http.get("/v1/models").status_code == 200
    server.wait_until(server.has_every_place_free, 30)
    assert server.log().count(WARNING) < 10


def test_a_client_that_leaves_with_a_pipelined_request_keeps_no_place(server):
    with Http1(server, body(stream=True, seed=SLOW, max_tokens=300)) as request:
        request.send(request.data + malformed.request1())
        assert request.status() == 200
    server.wait_until(server.has_every_place_free, 30)
