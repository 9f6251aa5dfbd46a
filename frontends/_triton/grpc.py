"""Serves Triton's `inference.GRPCInferenceService`.

It runs on the event loop, except that inference requests are decoded in a worker thread.
"""

from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskStatus

from engine import Engine, EngineError, InvalidRequestError
from frontends._server.grpc.calls import Call, Method, with_service_path
from frontends._server.grpc.errors import status_of
from frontends._server.grpc.messages import bounded_list, load_proto
from frontends._server.notices import collecting
from frontends._triton.model import MODEL_VERSION, TritonModel
from frontends._triton.reply import OutputValues, TritonReply
from frontends._triton.request import TritonRequest, check_parameters
from frontends._triton.tensors import INPUTS, OUTPUTS, TensorValues, datatype_of, pack, read_tensor

pb = load_proto(__package__, "triton")

_CONTENTS_FIELD_BY_DATATYPE = {
    "BYTES": "bytes_contents",
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
}


class TritonService:
    """Translates Triton's gRPC methods to calls of the `TritonModel`."""

    def __init__(self, engine: Engine, model: TritonModel) -> None:
        self._engine = engine
        self._model = model

    def methods(self) -> dict[str, Method]:
        """Return the service's methods by their paths."""
        methods = {
            "ServerLive": Method(self._server_live, probe=True),
            "ServerReady": Method(self._server_ready, probe=True),
            "ServerMetadata": Method(self._server_metadata),
            "ModelReady": Method(self._model_ready),
            "ModelMetadata": Method(self._model_metadata),
            "ModelConfig": Method(self._model_config),
            "RepositoryIndex": Method(self._repository_index),
            "ModelInfer": Method(self._infer),
            "ModelStreamInfer": Method(self._stream_infer),
        }
        return with_service_path("inference.GRPCInferenceService", methods)

    async def _server_live(self, call: Call) -> Any:
        return pb.ServerLiveResponse(live=not self._engine.engine_dead)

    async def _server_ready(self, call: Call) -> Any:
        return pb.ReadyResponse(ready=self._engine.check_health())

    async def _server_metadata(self, call: Call) -> Any:
        return pb.ServerMetadataResponse(**self._model.server_metadata())

    async def _model_ready(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        try:
            self._model.check_name(request.name, request.version)
        except InvalidRequestError:
            return pb.ReadyResponse(ready=False)
        return await self._server_ready(call)

    async def _model_metadata(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        return pb.ModelMetadataResponse(**self._model.metadata(request.name, request.version))

    async def _model_config(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        return pb.ModelConfigResponse(config=self._model.config(request.name, request.version))

    async def _repository_index(self, call: Call) -> Any:
        request = await call.read(pb.RepositoryIndexRequest)
        return pb.RepositoryIndexResponse(models=self._model.repository_index(request.ready))

    async def _infer(self, call: Call) -> Any:
        async with AsyncExitStack() as stack:
            with ExitStack() as memory_scope:
                request = await call.read_inference(
                    pb.ModelInferRequest, _read_request, memory_scope
                )
                reply = await self._model.start(request, stack, can_stream=False)
            del request  # A long reply must not keep the images alive.
            outputs = await reply.read_all()
            return _infer_response(reply, outputs)

    async def _stream_infer(self, call: Call) -> None:
        """Serve a stream of requests concurrently.

        They start in order, so that a `stop` finds the request that was sent before it.
        """
        # This allows as many unread refusals as running requests. Beyond that, we stop reading from
        # a client that reads no responses.
        in_flight = anyio.Semaphore(2 * self._engine.settings.max_requests)
        try:
            async with anyio.create_task_group() as tasks:
                while True:
                    await in_flight.acquire()
                    had_request = await tasks.start(self._serve_next_request, call, in_flight)
                    if not had_request:
                        return
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _serve_next_request(
        self, call: Call, in_flight: anyio.Semaphore, task_status: TaskStatus[bool]
    ) -> None:
        """Answer a stream's next request, and tell `task_status` whether there was one."""
        unparsed = await call.receive()
        if unparsed is None:
            task_status.started(False)
            return
        request_id = ""  # An error names its request, if that much could be read.

        def read(message: Any) -> TritonRequest:
            nonlocal request_id
            request_id = message.id
            return _read_request(message)

        async with AsyncExitStack() as stack:
            stack.callback(in_flight.release)
            report = stack.enter_context(call.reporting_request())
            memory_scope = stack.enter_context(ExitStack())
            try:
                try:
                    request = await call.translate(
                        unparsed, pb.ModelInferRequest, read, memory_scope
                    )
                finally:
                    # The next request cannot overtake this one, because nothing waits between here
                    # and the registration of this one's id.
                    task_status.started(True)
                # The notices go in each response, as a trailer could not name their request.
                with collecting() as notices:
                    reply = await self._model.start(request, stack, can_stream=True)
                del request  # A long reply must not keep the images alive.
                memory_scope.close()
                await reply.relay(partial(_write_response, call, reply, notices.headers()))
                report.succeed()
            except EngineError as error:
                if call.metadata.get("triton_grpc_error") == "true":
                    raise  # The client prefers a status, which ends the whole stream.
                report.fail(error)
                await call.write(_stream_error(request_id, error))


def _read_request(message: Any) -> TritonRequest:
    """Validate and decode a `ModelInferRequest`."""
    tensors = bounded_list(message.inputs, "inputs", len(INPUTS))
    outputs = bounded_list(message.outputs, "outputs", len(INPUTS))
    raw_contents = bounded_list(message.raw_input_contents, "raw_input_contents", len(INPUTS))
    if raw_contents and len(raw_contents) != len(tensors):
        raise InvalidRequestError("needs one entry for each input", "raw_input_contents")
    for part in (message, *tensors, *outputs):
        check_parameters(part.parameters)

    inputs: dict[str, TensorValues] = {}
    for index, tensor in enumerate(tensors):
        contents_field = _CONTENTS_FIELD_BY_DATATYPE[datatype_of(tensor.name)]
        if tensor.name in inputs:
            raise InvalidRequestError("is given twice", tensor.name)
        if raw_contents:
            data = memoryview(raw_contents[index])
        else:
            data = getattr(tensor.contents, contents_field)
        inputs[tensor.name] = read_tensor(tensor.name, tensor.datatype, tensor.shape, data)
    return TritonRequest(
        model=message.model_name,
        version=message.model_version,
        id=message.id,
        inputs=inputs,
        outputs=[output.name for output in outputs],
    )


def _infer_response(reply: TritonReply, outputs: OutputValues) -> Any:
    return pb.ModelInferResponse(
        model_name=reply.model,
        model_version=MODEL_VERSION,
        id=reply.id,
        outputs=[{"name": name, "datatype": OUTPUTS[name], "shape": [1]} for name in outputs],
        raw_output_contents=[pack(value) for value in outputs.values()],
    )


async def _write_response(
    call: Call, reply: TritonReply, notices: dict[str, str], outputs: OutputValues, is_last: bool
) -> None:
    response = _infer_response(reply, outputs)
    for name, value in notices.items():
        response.parameters[name].string_param = value
    response.parameters["triton_final_response"].bool_param = is_last
    await call.write(pb.ModelStreamInferResponse(infer_response=response))


def _stream_error(request_id: str, error: EngineError) -> Any:
    """Return the response that fails one request of a stream, and leaves the stream open."""
    status = status_of(error)
    response = pb.ModelStreamInferResponse(error_message=f"{status.code.name}: {status.message}")
    response.infer_response.id = request_id
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return response
