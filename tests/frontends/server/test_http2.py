"""A client that has gone before the server reads what it sent."""

from tests.frontends.wire import Http2


def test_frames_that_outlive_their_connection_end_no_worker(server):
    worker, lines = server.worker(), server.log().count("disconnected")
    worker.suspend()
    try:
        with Http2(server, b" " * 100_000) as request:
            request.upload(65_535)  # the whole window, which with its framing takes two reads
    finally:
        worker.resume()
    server.wait_until(lambda: server.log().count("disconnected") > lines)
    assert server.http.get("/live").status_code == 200
