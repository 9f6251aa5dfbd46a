"""An OpenTelemetry collector on the loopback, for OTLP over gRPC and over HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Collector:
    """Keeps what it is sent. While `answering` is clear, it takes requests and does not answer."""

    def __init__(self):
        self.requests = []
        self.headers = []
        self.answering = threading.Event()
        self.answering.set()
        self._changed = threading.Condition()

    def __enter__(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["content-length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = pb.ExportTraceServiceRequest.FromString(data)
                collector._take(request, headers | {"path": self.path})
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        return self

    def __exit__(self, *exc_info):
        self.answering.set()
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self._take(request, dict(context.invocation_metadata()))
        return pb.ExportTraceServiceResponse()

    def _take(self, request, headers):
        with self._changed:
            self.requests.append(request)
            self.headers.append(headers)
            self._changed.notify_all()
        self.answering.wait(60)

    def spans(self, trace_id=None):
        batches = [batch for request in list(self.requests) for batch in request.resource_spans]
        spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
        return [span for span in spans if trace_id in (None, span.trace_id.hex())]

    def wait_until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, 60)

    def wait_for_roots(self, trace_id, count=1):
        """Return the spans of requests in that trace. Each is sent after its children."""

        def roots():
            return [span for span in self.spans(trace_id) if span.kind == span.SPAN_KIND_SERVER]

        self.wait_until(lambda: len(roots()) >= count)
        return roots()


def attributes(owner):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return list(map(plain, content.values)) if value.HasField("array_value") else content

    return {each.key: plain(each.value) for each in owner.attributes}
