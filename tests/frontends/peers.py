"""A server with its gRPC port open, and the programs that stand in front of one."""

import sys
from pathlib import Path

import grpc
from smg_grpc_proto import vllm_engine_pb2_grpc

from bench.harness.inputs import data_uri, draw_image, user
from bench.harness.ports import reserve_port
from bench.harness.server import Server
from frontends._openengine.events import pb

SMG = str(Path(sys.executable).with_name("smg"))
JSON = {"content-type": "application/json"}  # gateways insist on it
CONTROL = {
    "GetServerInfo": (pb.Empty, pb.ServerInfo),
    "GetModelInfo": (pb.GetModelInfoRequest, pb.ModelInfo),
    "GetLoad": (pb.Empty, pb.LoadInfo),
    "Health": (pb.HealthRequest, pb.HealthResponse),
    "Abort": (pb.AbortRequest, pb.AbortResponse),
}


class Worker(Server):
    def __init__(self, command, settings):
        port = reserve_port()
        super().__init__(command, {"grpc_port": port, **settings})
        self.address = f"127.0.0.1:{port}"
        self.keyed = {"metadata": tuple(self.headers.items()), "timeout": 60}

    def __enter__(self):
        options = {"grpc.enable_http_proxy": 0, "grpc.initial_reconnect_backoff_ms": 100}
        self.channel = grpc.insecure_channel(self.address, options.items())
        self.stub = vllm_engine_pb2_grpc.VllmEngineStub(self.channel)
        return super().__enter__()

    def __exit__(self, *exc_info):
        self.channel.close()
        super().__exit__(*exc_info)

    def smg(self, method, request):
        return getattr(self.stub, method)(request, **self.keyed)

    def generate(self, request):
        """OpenEngine's."""
        path = "/openengine.v1.Inference/Generate"
        codec = (pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString)
        return self.channel.unary_stream(path, *codec)(request, **self.keyed)

    def control(self, method, keyed=True, **fields):
        """OpenEngine's."""
        request, response = CONTROL[method]
        codec = (request.SerializeToString, response.FromString)
        call = self.channel.unary_unary(f"/openengine.v1.Control/{method}", *codec)
        return call(request(**fields), **self.keyed if keyed else {})

    def start_again(self):
        """Wait for a signalled server to exit cleanly, and start it again on the same ports."""
        assert self.process.wait(60) == 0
        assert "Traceback" not in self.log()
        self.__exit__()
        return self.__enter__()

    def wait_until_running(self, count=1):
        self.wait_until(lambda: self.metrics()["requests_running"] == count)

    def aborts(self):
        return self.metrics().get('requests_total{outcome="abort"}', 0)


class Gateway(Server):
    """`smg launch`."""

    def __init__(self, urls, *flags):
        self._workers = len(urls)
        command = [SMG, "launch", "--host", "127.0.0.1", "--port", "{port}", *flags]
        self._metrics_port = reserve_port()
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(self._metrics_port)]
        command += ["--worker-startup-check-interval", "1", "--worker-urls", *urls]
        super().__init__(["env", "HF_HUB_OFFLINE=1", *command], {})
        self.headers = JSON

    def wait_until_ready(self):
        def ready():
            response = self.http.get("/readiness")
            return response.is_success and response.json()["healthy_workers"] == self._workers

        self.wait_until(ready)
        return self

    def total(self, name, label=""):
        """The sum of those samples of one of the gateway's metrics that have this label."""
        lines = self.http.get(f"http://127.0.0.1:{self._metrics_port}/metrics").text.splitlines()
        samples = [line for line in lines if line.startswith(name + "{") and label in line]
        return sum(float(line.split()[-1]) for line in samples)


def png(seed, size=(128, 96)):
    """Decoders agree on a PNG's pixels, as they do not on a JPEG's."""
    return data_uri(draw_image(seed, *size), "PNG")


def question(text, *urls, **fields):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": user(*images, text), "max_tokens": 12, "temperature": 0, **fields}


def chat(server, body):
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def said(reply):
    return reply["choices"][0]["message"]["content"]


def failure(call):
    """The status name and the message with which `call()`, or reading its stream, fails."""
    try:
        list(call())
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")
