"""What every gRPC call goes through: the key, the limits, its status and its log line."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import anyio
import msgspec
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

import engine
from engine import DeadlineError, Engine, InvalidRequestError
from frontends._server.auth import NEEDED, key_is_valid
from frontends._server.body import UPLOAD_SECONDS, BodyReader
from frontends._server.errors import StoppedError, UnknownModelError
from frontends._server.grpc.transport import Status, Wire
from media import Pool

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_SMALL = 1 << 16  # bytes of a message that is parsed on the loop
_QUERY_SECONDS = 5
_CODES = (
    (StoppedError, StatusCode.CANCELLED),
    (UnknownModelError, StatusCode.NOT_FOUND),
    (InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (DeadlineError, StatusCode.DEADLINE_EXCEEDED),
    (engine.OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    (engine.UnavailableError, StatusCode.UNAVAILABLE),
    (engine.EngineError, StatusCode.INTERNAL),
)

log = logging.getLogger("foveal")


class Refusal(Exception):
    """Ends a call with a status that no engine error stands for."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def status_of(error: Exception) -> Status:
    """Of an unforeseen error, nothing is shown."""
    known = [code for kind, code in _CODES if isinstance(error, kind)]
    if isinstance(error, Refusal):
        known = [error.code]
    if not known:
        log.error("A gRPC call failed", exc_info=error)
        return StatusCode.INTERNAL, "internal error"
    return known[0], str(error)[:600]  # it travels in a header, whose size clients limit


class Method(msgspec.Struct, frozen=True):
    """A message that `handle` returns is the reply. A `probe` needs no key."""

    handle: Callable[["Call"], Awaitable[Message | None]]
    probe: bool = False


class Calls:
    def __init__(
        self, engine: Engine, bodies: BodyReader, pool: Pool, methods: Mapping[str, Method]
    ) -> None:
        self.engine, self.bodies, self.pool = engine, bodies, pool
        self._methods = methods
        # A message's size is known only once all of it is here, so each is taken for the largest.
        settings = engine.settings
        self.queries = anyio.Semaphore(4)
        self.uploads = anyio.Semaphore(
            max(2, settings.media_memory_bytes // settings.max_body_bytes)
        )

    async def answer(self, wire: Wire) -> Status:
        call, started, outcome = Call(self, wire), time.monotonic(), "disconnected"
        method = self._methods.get(wire.path)
        try:
            if method is None:
                raise Refusal(StatusCode.UNIMPLEMENTED, "this method is not served")
            if not method.probe:
                call.require_key()
            if (reply := await method.handle(call)) is not None:
                await call.write(reply)
            outcome = "OK"
            return StatusCode.OK, ""
        except Exception as error:
            status = status_of(error)
            outcome = status[0].name
            return status
        finally:  # gateways poll several methods, so only those that bring work are logged
            level = logging.INFO if call.brought_work else logging.DEBUG
            took = time.monotonic() - started
            log.log(level, "%s gRPC %r %s %.3fs", wire.id, wire.path[:100], outcome, took)


class Call:
    """One call as messages."""

    def __init__(self, calls: Calls, wire: Wire) -> None:
        self._calls, self._wire = calls, wire
        self.metadata = wire.metadata
        self.brought_work = False

    def require_key(self) -> None:
        if not key_is_valid(self._calls.engine.settings, self.metadata.get("authorization", "")):
            raise Refusal(StatusCode.UNAUTHENTICATED, NEEDED)

    async def read(self, kind: type[M]) -> M:
        """The request of a call that carries no prompt."""
        async with self._calls.queries:  # some of these need no key, and any may be huge
            data = await self._only_message(_QUERY_SECONDS)
        if len(data) > _SMALL:
            raise engine.TooLargeError(f"a request to this method may have {_SMALL:,} bytes")
        return _parse(kind, data)

    async def read_work(self, kind: type[M], translate: Callable[[M], T], held: ExitStack) -> T:
        """The request of a call that may carry media. Its bytes count until `held` is closed."""
        self.brought_work = True
        async with self._calls.uploads:
            data = await self._only_message(UPLOAD_SECONDS)
        return await self.translate(data, kind, translate, held)

    async def receive(self) -> bytes | None:
        """The next of a stream of requests, for `translate`. It may be long in coming."""
        self.brought_work = True
        return await self._wire.receive()

    async def translate(
        self, data: bytes, kind: type[M], translate: Callable[[M], T], held: ExitStack
    ) -> T:
        """`translate` runs in a worker."""
        self._calls.bodies.account(held)(len(data))
        return await self._calls.pool.run(lambda: translate(_parse(kind, data)))

    async def write(self, message: Any) -> None:
        await self._wire.send(message.SerializeToString())

    async def _only_message(self, seconds: float) -> bytes:
        seconds = min(seconds, self._calls.engine.settings.request_timeout or seconds)
        with anyio.move_on_after(seconds):
            if (data := await self._wire.receive()) is None:
                raise InvalidRequestError("the call has no request")
            return data
        raise DeadlineError("the upload took too long")


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None
