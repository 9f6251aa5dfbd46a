"""Wraps every HTTP exchange, which is one request and its reply, on the event loop.

It gives the request an id, cancels its handler on a disconnect, ends the reply safely, and records
the log line, the spans and the metrics.
"""

import logging
import re
import uuid
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import anyio
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine import OverloadedError
from frontends._server.errors import ErrorFormatter, error_response
from frontends._server.notices import collecting
from frontends._server.pacing import RequestPacer
from frontends._server.reports import SERVER_TIMING, TRACE_HEADERS, Ending, RequestReport

# Writes are kept small, so that a slow reader can be told from one that has stopped.
_MAX_WRITE_BYTES = 1 << 16
_FINAL_WRITE_SECONDS = 1
_PROBE_PATHS = ("/health", "/ping", "/live", "/metrics", "/v2/health/live", "/v2/health/ready")
# An id of this form is safe in a header and in the log.
REQUEST_ID = re.compile(r"[!-~]{1,256}")
# A replica's parent says in this when the request reached it, by the machine's monotonic clock.
ARRIVAL_HEADER = b"x-foveal-arrived-at"

log = logging.getLogger("foveal")
# This is `request.state`, for code that is not handed the request. It is None outside of HTTP.
current_state: ContextVar[Mapping[str, Any] | None] = ContextVar("foveal_state", default=None)


def route_path(scope: Scope) -> str:
    """Return the path as the router sees it, whether or not a proxy has removed the root path."""
    path: str = scope["path"]
    root_path = scope.get("root_path", "")
    if not _is_at_or_below(path, root_path):
        return path
    return path.removeprefix(root_path) or "/"


def _is_at_or_below(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def _client_request_id(scope: Scope) -> str | None:
    """Return the first x-request-id header, if there is one and it is valid."""
    for name, value in scope["headers"]:
        if name == b"x-request-id":
            request_id: str = value.decode("latin-1")
            return request_id if REQUEST_ID.fullmatch(request_id) else None
    return None


def _trace_headers(scope: Scope) -> dict[str, str]:
    """Return the headers that place the request in its caller's trace."""
    headers = Headers(scope=scope)
    return {name: ",".join(headers.getlist(name)) for name in TRACE_HEADERS if name in headers}


class ExchangeMiddleware:
    """Runs every HTTP request, and shares these attributes of `request.state` with its handler.

    - `request_id` is the id in the reply's headers and in the log.
    - `named` says whether the client's header chose that id, so other requests may have it too.
    - `arrived_at` is the monotonic time at which it reached the server.
    - `tasks` is a task group that is cancelled when the request ends.
    - `note` may be set by the handler to a few words for the log line.
    - `is_routine` may be set by the handler, to log that line at the debug level only.

    `error_formatters` maps a path to the format of errors at and below it, and the first match
    wins. It also applies to errors that come before the router.
    """

    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[Route],
        error_formatters: Mapping[str, ErrorFormatter | None],
    ) -> None:
        self._app = app
        self._routes = routes
        self._error_formatters = error_formatters
        self._pacer = RequestPacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        state = scope["state"]
        tracer = state.get("tracer")
        report = RequestReport(tracer, _trace_headers(scope) if tracer else {})
        if state.get("has_parent"):
            report.started_at = float(dict(scope["headers"]).get(ARRIVAL_HEADER, report.started_at))
        state["arrived_at"] = report.started_at
        path = route_path(scope)
        client_request_id = _client_request_id(scope)
        state["named"] = client_request_id is not None
        state["request_id"] = client_request_id or uuid.uuid4().hex
        state["error_formatter"] = self._find_error_formatter(path)

        exchange = _Exchange(scope, receive, send, report)
        token = current_state.set(state)
        try:
            with report:
                if path in _PROBE_PATHS:
                    await exchange.run(self._app)
                else:
                    await self._pacer.wait()
                    await exchange.run(self._admit_and_serve)
        finally:
            current_state.reset(token)
            self._record(scope, path, exchange, report)

    async def _admit_and_serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app, or reply with an error if the connection is over `max_connections`."""
        app = self._app
        connection = scope["state"].get("connection")
        if connection is not None:  # Only hypercorn provides one.
            try:
                connection.admit()
            except OverloadedError as error:
                app = await error_response(Request(scope), error)
        await app(scope, receive, send)

    def _find_error_formatter(self, path: str) -> ErrorFormatter | None:
        for prefix, formatter in self._error_formatters.items():
            if _is_at_or_below(path, prefix):
                return formatter
        return None

    def _find_route(self, path: str) -> str | None:
        """Return the pattern of the path's route. A refused request never reaches the router."""
        for route in self._routes:
            if route.path_regex.match(path):
                return route.path
        return None

    def _record(
        self, scope: Scope, path: str, exchange: "_Exchange", report: RequestReport
    ) -> None:
        """Write a finished request's log line and spans, and count it in the metrics."""
        state = scope["state"]
        ending = Ending(
            request_id=state["request_id"],
            method=scope["method"],
            path=scope["path"],
            route=self._find_route(path),
            status=exchange.status if exchange.replied else "disconnected",
            note=state.get("note", ""),
            is_routine=path in _PROBE_PATHS or state.get("is_routine", False),
        )
        report.finish(ending)
        state["metrics"].record_reply(
            ending.route, ending.status, report.seconds, exchange.num_received_bytes
        )


class _Exchange:
    """Stands between the server and the app for one request.

    The app's last message is sent as if more were to come. The reply is really ended only once the
    rest of the upload has been read, because ending it sooner would hang an HTTP/1.1 client.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, report: RequestReport) -> None:
        self.status = 0
        self.num_received_bytes = 0
        self.replied = False
        self._scope = scope
        self._server_receive = receive
        self._server_send = send
        self._report = report
        self._handler_scope = anyio.CancelScope()
        self._final_write_scope = anyio.CancelScope()
        self._upload_done = anyio.Event()

    async def run(self, app: ASGIApp) -> None:
        """Run `app` until it returns or the client disconnects, and then end the reply."""
        state = self._scope["state"]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_for_disconnect)
            state["tasks"] = tasks
            with self._handler_scope, collecting() as notices:
                self._notices = notices
                try:
                    await app(self._scope, self._receive, self._send)
                except Exception:
                    # Starlette has already sent a 500, if the reply had not begun.
                    log.exception("Request %s failed", state["request_id"])
                await self._discard_rest_of_upload()
            if self.replied and not self._handler_scope.cancel_called:
                with self._final_write_scope:
                    await self._server_send({"type": "http.response.body"})
            tasks.cancel_scope.cancel()

    async def _watch_for_disconnect(self) -> None:
        """Cancel the handler if the client disconnects after the upload.

        `send` does not raise after a disconnect, so this is the only way to learn of one.
        """
        await self._upload_done.wait()
        while True:
            message = await self._server_receive()
            if message["type"] == "http.disconnect":
                break
        self._handler_scope.cancel()
        # hypercorn also reports a disconnect midway through ending a reply, and needs time to
        # finish. But on HTTP/2, ending a reply to a client that has really gone would never return.
        self._final_write_scope.deadline = anyio.current_time() + _FINAL_WRITE_SECONDS

    async def _receive(self) -> Message:
        """Return the next part of the upload. If there is none, wait to be cancelled."""
        if not self._upload_done.is_set():
            message = await self._server_receive()
            if message["type"] == "http.request":
                self.num_received_bytes += len(message.get("body", b""))
                if not message.get("more_body"):
                    self._upload_done.set()
                return message
            self._handler_scope.cancel()  # The client has disconnected during the upload.
        await anyio.sleep_forever()
        raise AssertionError("sleep_forever ends only by cancellation")

    async def _send(self, message: Message) -> None:
        """Pass on the app's message, with our headers added and a large body split up."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = list(message.get("headers", ()))
            headers += self._extra_headers() + self._timing_headers(dict(headers))
            message = {**message, "headers": headers}
        elif not message.get("more_body"):
            self.replied = True
            message = {**message, "more_body": True}  # `run` ends the reply.

        body = message.get("body", b"")
        if len(body) <= _MAX_WRITE_BYTES:
            await self._server_send(message)
            return
        for start in range(0, len(body), _MAX_WRITE_BYTES):
            await self._server_send({**message, "body": body[start : start + _MAX_WRITE_BYTES]})

    def _extra_headers(self) -> list[tuple[bytes, bytes]]:
        headers = {"x-request-id": self._scope["state"]["request_id"], **self._notices.headers()}
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def _timing_headers(self, app_headers: Mapping[bytes, bytes]) -> list[tuple[bytes, bytes]]:
        """Return `Server-Timing` for a whole reply. A stream's headers precede most of its time."""
        server_timing = self._report.server_timing()
        if server_timing is None or b"content-length" not in app_headers:
            return []
        headers = [(SERVER_TIMING.encode(), server_timing.encode())]
        allowed_origin = app_headers.get(b"access-control-allow-origin")
        if allowed_origin:  # A page's Performance API needs this to show the header.
            headers.append((b"timing-allow-origin", allowed_origin))
        return headers

    async def _discard_rest_of_upload(self) -> None:
        """Read whatever the app has not read, for at most `client_timeout` seconds."""
        if self._upload_done.is_set():
            return
        client_timeout = self._scope["state"]["settings"].client_timeout
        with anyio.move_on_after(client_timeout):
            while not self._upload_done.is_set():
                await self._receive()
        # The watcher now takes over the reading, or hypercorn could block on a full queue.
        self._upload_done.set()
