"""Gives a gRPC method its call as protobuf messages, within the limits on memory and time.

It runs on the event loop. Inference requests are parsed and translated in a worker thread.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from engine import Engine, InvalidRequestError, OverloadedError, TooLargeError
from frontends._server.auth import KEY_REQUIRED_MESSAGE, authenticate
from frontends._server.grpc.call_report import CallReport
from frontends._server.grpc.errors import Refusal
from frontends._server.grpc.message_size import parsed_bytes
from frontends._server.grpc.raw_call import RawCall
from frontends._server.grpc.read_slots import ReadSlots
from frontends._server.reports import Tracer
from media import Pool

M = TypeVar("M", bound=Message)
T = TypeVar("T")

# A message up to this size needs no measuring, and is cheap enough to parse on the event loop.
_SMALL_MESSAGE_BYTES = 1 << 16
# Parsing multiplies a size by at most this much, because two bytes can be an empty message.
_MAX_PARSE_GROWTH = 128
_CONTROL_TIMEOUT_SECONDS = 5
_MAX_INFERENCE_SLOTS = 4


class Method(msgspec.Struct, frozen=True):
    """Describes one gRPC method. A message that `handle` returns is sent as the reply.

    A `probe` is a health check, and needs no API key.
    """

    handle: Callable[["Call"], Awaitable[Message | None]]
    probe: bool = False


def with_service_path(service: str, methods: Mapping[str, Method]) -> dict[str, Method]:
    """Return a service's methods under the paths that clients call them by."""
    return {f"/{service}/{name}": method for name, method in methods.items()}


class CallResources:
    """Holds what all calls share: the engine, the worker pool, the tracer and the read slots."""

    def __init__(self, engine: Engine, pool: Pool, tracer: Tracer | None) -> None:
        self.engine = engine
        self.pool = pool
        self.tracer = tracer
        settings = engine.settings
        timeout = settings.client_timeout
        if settings.request_timeout:
            timeout = min(timeout, settings.request_timeout)

        # Control calls have their own slots, so that liveness and aborts never wait for media.
        self.control_slots = ReadSlots(
            num_slots=2, slow_after=0.25, timeout=min(timeout, _CONTROL_TIMEOUT_SECONDS)
        )
        # This many of the largest messages fit in a quarter of the memory budget.
        num_affordable = settings.media_memory_bytes // 4 // settings.max_body_bytes
        num_slots = min(max(1, num_affordable), _MAX_INFERENCE_SLOTS)
        self.inference_slots = ReadSlots(num_slots=num_slots, slow_after=1, timeout=timeout)


class UnparsedMessage:
    """Owns a message's bytes, so that they are freed once parsed, whoever still refers to this."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def take(self) -> bytes:
        """Return the bytes, and drop the reference to them."""
        data = self.data
        self.discard()
        return data

    def discard(self) -> None:
        """Drop the reference to the bytes."""
        self.data = b""


class Call:
    """Reads and writes the protobuf messages of one call."""

    def __init__(self, resources: CallResources, raw_call: RawCall) -> None:
        self.metadata = raw_call.metadata
        self.is_inference = False
        self._resources = resources
        self._engine = resources.engine
        self._raw_call = raw_call
        self._num_reported_requests = 0

    def require_key(self) -> str:
        """Return the caller's tenant, or refuse the call if it has no valid API key."""
        tenant = authenticate(self._engine.settings, self.metadata.get("authorization", ""))
        if tenant is None:
            raise Refusal(StatusCode.UNAUTHENTICATED, KEY_REQUIRED_MESSAGE)
        return tenant

    async def read(self, message_class: type[M]) -> M:
        """Return the request of a control call, which is one that carries no prompt."""
        with ExitStack() as slot:
            data = await self._resources.control_slots.receive(self._raw_call, slot)
        if len(data) > _SMALL_MESSAGE_BYTES:
            raise TooLargeError(f"a request to this method may have {_SMALL_MESSAGE_BYTES:,} bytes")
        return _parse(message_class, data)

    async def read_inference(
        self, message_class: type[M], translate: Callable[[M], T], memory_scope: ExitStack
    ) -> T:
        """Read a request that may carry media, and return what `translate` makes of it.

        `translate` runs in a worker thread. The request is charged to the engine's memory budget
        until `memory_scope` closes.
        """
        self.is_inference = True
        set_reserved_bytes = memory_scope.enter_context(self._engine.hold_memory())

        def try_reserve_largest() -> bool:
            try:
                set_reserved_bytes(self._engine.settings.max_body_bytes)
            except (OverloadedError, TooLargeError):
                return False
            return True

        slots = self._resources.inference_slots
        with ExitStack() as slot:
            message = UnparsedMessage(
                await slots.receive(self._raw_call, slot, try_reserve_largest)
            )
            # A large message keeps its slot while it is parsed, so that copies do not pile up.
            if len(message.data) <= _SMALL_MESSAGE_BYTES:
                slot.close()
            return await self._translate(message, message_class, translate, set_reserved_bytes)

    async def receive(self) -> UnparsedMessage | None:
        """Return the next of a stream of requests for `translate`, or None at the stream's end.

        The request may be long in coming, so this takes no slot and has no timeout.
        """
        self.is_inference = True
        data = await self._raw_call.receive()
        return None if data is None else UnparsedMessage(data)

    @contextmanager
    def reporting_request(self) -> Iterator[CallReport]:
        """Give one of a stream's requests a log line and spans of its own.

        A stream may last for days, so its own report must not collect them.
        """
        self._num_reported_requests += 1
        raw_call = self._raw_call
        request_id = f"{raw_call.id}.{self._num_reported_requests}"
        report = CallReport(self._resources.tracer, raw_call, request_id, raw_call.path)
        try:
            with report:
                yield report
        except Exception as error:
            report.fail(error)
            raise
        finally:
            report.finish_call(is_routine=False)

    async def translate(
        self,
        message: UnparsedMessage,
        message_class: type[M],
        translate: Callable[[M], T],
        memory_scope: ExitStack,
    ) -> T:
        """Parse, translate and charge a message from `receive`, as `read_inference` does."""
        set_reserved_bytes = memory_scope.enter_context(self._engine.hold_memory())
        return await self._translate(message, message_class, translate, set_reserved_bytes)

    async def _translate(
        self,
        message: UnparsedMessage,
        message_class: type[M],
        translate: Callable[[M], T],
        set_reserved_bytes: Callable[[int], None],
    ) -> T:
        pool = self._resources.pool
        wire_size = len(message.data)

        def parse_and_translate() -> T:
            parsed = _parse(message_class, message.take())
            return translate(parsed)

        try:
            set_reserved_bytes(wire_size)
            if wire_size <= _SMALL_MESSAGE_BYTES:
                parsed_size = wire_size * _MAX_PARSE_GROWTH
            else:
                parsed_size = await pool.run(lambda: parsed_bytes(message.data, message_class))
            # protobuf hands out a copy of a field, and converting that makes another.
            set_reserved_bytes(parsed_size + 2 * wire_size)
            result = await pool.run(parse_and_translate)
        finally:
            message.discard()
        set_reserved_bytes(parsed_size)
        return result

    async def write(self, message: Any) -> None:
        """Send a protobuf message to the client."""
        await self._raw_call.send(message.SerializeToString())


def _parse(message_class: type[M], data: bytes) -> M:
    try:
        return message_class.FromString(data)
    except DecodeError:
        name = message_class.DESCRIPTOR.name
        raise InvalidRequestError(f"the message is not a valid {name}") from None
