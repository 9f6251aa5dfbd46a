"""Wraps every HTTP request: its id, log line and count, a disconnect, and a safe end."""

import logging
import re
import time
import uuid
from collections.abc import Mapping, Sequence

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine import OverloadedError
from frontends._server.errors import Wording, error_response
from frontends._server.notices import collecting

_PIECE = 1 << 16  # bytes in one write, so that a slow reader can be told from one that has stopped
_CALM_SECONDS = 0.0003
_CALM_TURNS = 6
_MOST_TURNS = 16  # with more, a loop that streams keep busy admits too few requests a second
_PROBES = ("/health", "/ping", "/live", "/metrics", "/v2/health/live", "/v2/health/ready")
REQUEST_ID = re.compile(r"[!-~]{1,256}")  # safe in a header and in the log

log = logging.getLogger("foveal")


def route_path(scope: Scope) -> str:
    """As the router sees it. A proxy may or may not have taken the root path off."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path


class Exchanges:
    """A handler finds `state.request_id`, and may leave a few words in `state.note` for the log.
    What it starts in `state.tasks` is cancelled when the request ends.

    If the id is `state.named` by the caller, other requests may have it too.
    `wordings` shape the errors at and below a path, also those that come before the router.
    """

    def __init__(
        self, app: ASGIApp, routes: Sequence[Route], wordings: Mapping[str, Wording | None]
    ) -> None:
        self._app, self._routes, self._wordings = app, routes, wordings
        self._turnstile = anyio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        state, started = scope["state"], time.monotonic()
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        state["named"] = named = REQUEST_ID.fullmatch(given.decode("latin-1"))
        state["request_id"] = named[0] if named else uuid.uuid4().hex
        path = route_path(scope)
        probe = path in _PROBES
        own = (each for top, each in self._wordings.items() if f"{path}/".startswith(f"{top}/"))
        state["wording"] = next(own, None)
        exchange = _Exchange(scope, receive, send)
        try:
            if not probe:
                async with self._turnstile:
                    await _calm_turns()
            await exchange.run(self._app if probe else self._serve)
        finally:
            status = exchange.status if exchange.replied else "disconnected"
            seconds = time.monotonic() - started
            # Matched here, as a refusal may come before the router.
            route = next((each.path for each in self._routes if each.path_regex.match(path)), None)
            state["traffic"].count(route, status, seconds, exchange.received)
            log.log(
                logging.DEBUG if probe else logging.INFO,
                "%s %s %r %s %.3fs %s",
                state["request_id"],
                scope["method"],
                scope["path"][:100],
                status,
                seconds,
                state.get("note", ""),
            )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if connection := scope["state"].get("connection"):  # only hypercorn gives one
                connection.serve()
        except OverloadedError as error:
            app = await error_response(Request(scope), error)
        await app(scope, receive, send)


async def _calm_turns() -> None:
    """Wait for short turns of the loop. A crowd of new requests then queues here, one by one,
    and turns stay short for running streams and for health checks."""
    calm = 0
    for _ in range(_MOST_TURNS):
        start = time.monotonic()
        await anyio.lowlevel.checkpoint()
        calm += time.monotonic() - start < _CALM_SECONDS
        if calm == _CALM_TURNS:
            return


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._work = anyio.CancelScope()
        self._ending = anyio.CancelScope()
        self._uploaded = anyio.Event()
        self.status = self.received = 0
        self.replied = False

    async def run(self, app: ASGIApp) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch)
            self._scope["state"]["tasks"] = tasks
            with self._work, collecting() as self._notices:
                try:
                    await app(self._scope, self._read, self._write)
                except Exception:  # Starlette has sent a 500, if the reply had not begun
                    log.exception("Request %s failed", self._scope["state"]["request_id"])
                await self._drain()
            if self.replied and not self._work.cancel_called:
                with self._ending:
                    await self._send({"type": "http.response.body"})
            tasks.cancel_scope.cancel()

    async def _watch(self) -> None:
        """`send` does not raise after a disconnect, so this is the only way to learn of one."""
        await self._uploaded.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._work.cancel()
        # hypercorn also says "disconnect" midway through ending a reply, and must be let finish.
        # But on HTTP/2, ending a reply to a client that has really gone would wait for ever.
        self._ending.deadline = anyio.current_time() + 1

    async def _read(self) -> Message:
        if not self._uploaded.is_set():
            message = await self._receive()
            if message["type"] == "http.request":
                self.received += len(message.get("body", b""))
                if not message.get("more_body"):
                    self._uploaded.set()
                return message
            self._work.cancel()
        await anyio.sleep_forever()
        raise AssertionError

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            own = {"x-request-id": self._scope["state"]["request_id"], **self._notices.headers()}
            headers = [(name.encode(), value.encode()) for name, value in own.items()]
            message = {**message, "headers": [*message.get("headers", ()), *headers]}
        elif not message.get("more_body"):  # held open until the request has been read
            self.replied = True
            message = {**message, "more_body": True}
        if len(body := message.get("body", b"")) <= _PIECE:
            await self._send(message)
        else:
            for at in range(0, len(body), _PIECE):
                await self._send({**message, "body": body[at : at + _PIECE]})

    async def _drain(self) -> None:
        """Ending a reply during the upload would hang an HTTP/1.1 client."""
        if self._uploaded.is_set():
            return
        with anyio.move_on_after(self._scope["state"]["engine"].settings.client_timeout):
            while not self._uploaded.is_set():
                await self._read()
        self._uploaded.set()  # the watcher takes over, or hypercorn could block on a full queue
