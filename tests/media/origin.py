"""A loopback HTTP server for media URLs, on threads so that it suits any event loop."""

import select
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio


class Origin:
    """Use as `with Origin() as origin`. Each method adds a route and returns its URL.

    A policy reaches it with `allowed_media_domains=("127.0.0.1",)`.
    """

    def __init__(self, tls=None):
        self.requests = []  # (path, headers), in order of arrival
        self.hangups = 0  # Clients that left a hanging or dripping reply
        self._routes = {}
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.origin = self
        if tls is not None:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self._root = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def url(self, path):
        """The URL of `path`. Without a route it answers 404."""
        return self._root + path

    def route(self, reply, path=None):
        """Answer with `reply(handler)`, given the `BaseHTTPRequestHandler`."""
        path = path or f"/{len(self._routes)}"
        self._routes[path] = reply
        return self.url(path)

    def serve(self, body, *, status=200, headers=None, path=None, gate=None):
        """Answer with `body`, once the `threading.Event` `gate` is set if there is one.

        A header whose value is None is left out.
        """

        def reply(handler):
            while gate is not None and not gate.wait(0.01) and not self._closing.is_set():
                pass
            _start(handler, status, {"Content-Length": len(body)} | (headers or {}))
            handler.wfile.write(body)

        return self.route(reply, path)

    def redirect(self, location, *, status=302, path=None):
        return self.serve(b"", status=status, headers={"Location": location}, path=path)

    def hang(self):
        """Take the request and never answer."""
        return self.route(lambda handler: self._hold(handler, b""))

    def drip(self):
        """Send a byte every few milliseconds, without end."""

        def reply(handler):
            _start(handler, 200, {})
            self._hold(handler, b"x")

        return self.route(reply)

    async def wait_until(self, *, requests=0, hangups=0):
        """Wait for at least this many requests and hangups."""

        def wait():
            with self._changed:
                return self._changed.wait_for(
                    lambda: len(self.requests) >= requests and self.hangups >= hangups, 20
                )

        assert await anyio.to_thread.run_sync(wait), (len(self.requests), self.hangups)

    def _answer(self, handler):
        with self._changed:
            self.requests.append((handler.path, handler.headers))
            self._changed.notify_all()
        reply = self._routes.get(handler.path.partition("?")[0])
        with suppress(OSError):
            reply(handler) if reply else handler.send_error(404)

    def _hold(self, handler, drop):
        poller = select.poll()
        poller.register(handler.connection, select.POLLIN)
        with suppress(OSError):
            while not self._closing.is_set() and not poller.poll(20):
                handler.wfile.write(drop)
        with self._changed:
            self.hangups += 1
            self._changed.notify_all()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    daemon_threads = False  # So that closing joins them.


class _Handler(BaseHTTPRequestHandler):
    timeout = 20

    def do_GET(self):
        self.server.origin._answer(self)

    def log_message(self, *args):
        pass


def _start(handler, status, headers):
    handler.send_response(status)
    for name, value in headers.items():
        if value is not None:
            handler.send_header(name, str(value))
    handler.end_headers()
