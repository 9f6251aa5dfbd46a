"""The report of a gRPC call, or of one request of a stream. It is used on the event loop."""

from grpc import StatusCode

from frontends._server.errors import redact_for_log
from frontends._server.grpc.errors import GrpcStatus, status_of
from frontends._server.grpc.raw_call import RawCall
from frontends._server.reports import TRACE_HEADERS, Ending, RequestReport, Tracer


class CallReport(RequestReport):
    """Takes the caller's trace from the call's metadata, and names its ending by a gRPC status."""

    def __init__(
        self, tracer: Tracer | None, raw_call: RawCall, request_id: str, route: str | None
    ) -> None:
        metadata = raw_call.metadata
        super().__init__(
            tracer, {name: metadata[name] for name in TRACE_HEADERS if name in metadata}
        )
        self.status = "disconnected"  # This stays if the call is cancelled.
        self._note = ""
        self._request_id = request_id
        self._path = raw_call.path
        self._route = route

    def succeed(self) -> GrpcStatus:
        """Note that the request was answered, and return the status that says so."""
        self.status = "OK"
        return GrpcStatus(StatusCode.OK)

    def fail(self, error: Exception) -> GrpcStatus:
        """Note the error without the caller's data, and return the status that says so."""
        status = status_of(error)
        self.status = status.code.name
        self._note = redact_for_log(error, status.message)
        return status

    def finish_call(self, is_routine: bool) -> None:
        """End the request now, queue its spans, and write its log line."""
        ending = Ending(
            request_id=self._request_id,
            method="gRPC",
            path=self._path,
            route=self._route,
            status=self.status,
            note=self._note,
            is_routine=is_routine,
        )
        self.finish(ending)
