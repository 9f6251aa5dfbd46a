"""What every gRPC call goes through: the key, the limits, its status and its log line."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

import engine
from engine import DeadlineError, Engine, InvalidRequestError
from frontends._server.auth import ANYONE, NEEDED, serving, tenant_of
from frontends._server.errors import StoppedError, UnknownModelError, for_log
from frontends._server.grpc.message_size import parsed_bytes
from frontends._server.grpc.read_slots import Intake
from frontends._server.grpc.transport import Status, Wire
from frontends._server.metrics import Traffic
from frontends._server.notices import collecting
from media import Pool

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_SMALL = 1 << 16  # bytes of a message that is parsed on the loop
_SMALL_GROWTH = 128  # times its size, at most, once it is parsed: two bytes can be an empty message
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
        self, engine: Engine, pool: Pool, methods: Mapping[str, Method], traffic: Traffic
    ) -> None:
        self.engine, self.pool = engine, pool
        self._methods, self._traffic = methods, traffic
        settings = engine.settings
        seconds = min(settings.client_timeout, settings.request_timeout or settings.client_timeout)
        # Apart, so that liveness and aborts never wait for media.
        self.queries = Intake(2, grace=0.25, seconds=min(seconds, _QUERY_SECONDS))
        places = settings.media_memory_bytes // 4 // settings.max_body_bytes
        self.uploads = Intake(min(max(1, places), 4), grace=1, seconds=seconds)

    async def answer(self, wire: Wire) -> Status:
        call, started, outcome = Call(self, wire), time.monotonic(), "disconnected"
        method, note = self._methods.get(wire.path), ""
        try:
            if method is None:
                raise Refusal(StatusCode.UNIMPLEMENTED, "this method is not served")
            tenant = ANYONE if method.probe else call.require_key()
            with serving(self.engine, tenant), collecting() as notices:
                reply = await method.handle(call)
            wire.trailers |= notices.headers()
            if reply is not None:
                await call.write(reply)
            outcome = "OK"
            return StatusCode.OK, ""
        except Exception as error:
            status = status_of(error)
            outcome, note = status[0].name, for_log(error, status[1])
            return status
        finally:  # gateways poll several methods, so only those that bring work are logged
            level = logging.INFO if call.brought_work else logging.DEBUG
            took = time.monotonic() - started
            self._traffic.count(wire.path if method else None, outcome, took)
            log.log(level, "%s gRPC %r %s %.3fs %s", wire.id, wire.path[:100], outcome, took, note)


class Call:
    """One call as messages."""

    def __init__(self, calls: Calls, wire: Wire) -> None:
        self._calls, self._wire = calls, wire
        self.metadata = wire.metadata
        self.brought_work = False

    def require_key(self) -> str:
        """Return the caller's tenant."""
        tenant = tenant_of(self._calls.engine.settings, self.metadata.get("authorization", ""))
        if tenant is None:
            raise Refusal(StatusCode.UNAUTHENTICATED, NEEDED)
        return tenant

    async def read(self, kind: type[M]) -> M:
        """The request of a call that carries no prompt."""
        with ExitStack() as place:
            data = await self._calls.queries.receive(self._wire, place)
        if len(data) > _SMALL:
            raise engine.TooLargeError(f"a request to this method may have {_SMALL:,} bytes")
        return _parse(kind, data)

    async def read_work(self, kind: type[M], translate: Callable[[M], T], held: ExitStack) -> T:
        """The request of a call that may carry media. Its bytes count until `held` is closed."""
        self.brought_work = True
        hold = held.enter_context(self._calls.engine.hold_memory())

        def count() -> bool:
            with suppress(engine.OverloadedError, engine.TooLargeError):
                hold(self._calls.engine.settings.max_body_bytes)
                return True
            return False

        with ExitStack() as place:
            data = [await self._calls.uploads.receive(self._wire, place, count)]
            if len(data[0]) <= _SMALL:  # a large one keeps it, so that copies do not pile up
                place.close()
            return await self._translate(data, kind, translate, hold)

    async def receive(self) -> list[bytes]:
        """The next of a stream of requests, if any, for `translate`. It may be long in coming."""
        self.brought_work = True
        data = await self._wire.receive()
        return [] if data is None else [data]

    async def translate(
        self, data: list[bytes], kind: type[M], translate: Callable[[M], T], held: ExitStack
    ) -> T:
        """`translate` runs in a worker."""
        hold = held.enter_context(self._calls.engine.hold_memory())
        return await self._translate(data, kind, translate, hold)

    async def _translate(
        self,
        data: list[bytes],
        kind: type[M],
        translate: Callable[[M], T],
        hold: Callable[[int], None],
    ) -> T:
        """The bytes are taken out of `data`, so that they are freed as soon as they are parsed."""
        size, pool = len(data[0]), self._calls.pool
        try:
            hold(size)
            if size <= _SMALL:
                parsed = size * _SMALL_GROWTH
            else:
                parsed = await pool.run(lambda: parsed_bytes(data[0], kind))
            hold(parsed + 2 * size)  # protobuf hands out a copy of a field, which is converted
            result = await pool.run(lambda: translate(_parse(kind, data.pop())))
        finally:
            data.clear()
        hold(parsed)
        return result

    async def write(self, message: Any) -> None:
        await self._wire.send(message.SerializeToString())


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None
