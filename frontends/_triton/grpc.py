"""Triton's `inference.GRPCInferenceService`."""

from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskStatus

from engine import Engine, EngineError, InvalidRequestError
from frontends._server.grpc.calls import Call, Method, status_of
from frontends._server.grpc.messages import bounded, load_proto
from frontends._server.notices import collecting
from frontends._triton.model import Inference, Model, Outputs, Reply, check_parameters
from frontends._triton.tensors import INPUTS, OUTPUTS, Values, datatype_of, pack, read_tensor

pb = load_proto(__package__, "triton")

_CONTENTS = {"BYTES": "bytes", "BOOL": "bool", "INT32": "int", "UINT64": "uint64", "FP32": "fp32"}


class Triton:
    def __init__(self, engine: Engine, model: Model) -> None:
        self._engine = engine
        self._model = model

    def methods(self) -> dict[str, Method]:
        methods = {
            "ServerLive": Method(self._live, probe=True),
            "ServerReady": Method(self._ready, probe=True),
            "ServerMetadata": Method(self._server),
            "ModelReady": Method(self._model_ready),
            "ModelMetadata": Method(self._metadata),
            "ModelConfig": Method(self._config),
            "RepositoryIndex": Method(self._index),
            "ModelInfer": Method(self._infer),
            "ModelStreamInfer": Method(self._stream_infer),
        }
        return {f"/inference.GRPCInferenceService/{name}": m for name, m in methods.items()}

    async def _live(self, call: Call) -> Any:
        return pb.ServerLiveResponse(live=not self._engine.engine_dead)

    async def _ready(self, call: Call) -> Any:
        return pb.ReadyResponse(ready=self._engine.check_health())

    async def _server(self, call: Call) -> Any:
        return pb.ServerMetadataResponse(**self._model.server_metadata())

    async def _model_ready(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        try:
            self._model.check_name(request.name, request.version)
        except InvalidRequestError:
            return pb.ReadyResponse(ready=False)
        return await self._ready(call)

    async def _metadata(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        return pb.ModelMetadataResponse(**self._model.metadata(request.name, request.version))

    async def _config(self, call: Call) -> Any:
        request = await call.read(pb.ModelRequest)
        return pb.ModelConfigResponse(config=self._model.config(request.name, request.version))

    async def _index(self, call: Call) -> Any:
        request = await call.read(pb.RepositoryIndexRequest)
        return pb.RepositoryIndexResponse(models=self._model.index(request.ready))

    async def _infer(self, call: Call) -> Any:
        async with AsyncExitStack() as stack:
            with ExitStack() as held:
                request = await call.read_work(pb.ModelInferRequest, _read, held)
                reply = await self._model.start(request, stack, streams=False)
            del request  # a long reply must not keep the images alive
            return _response(reply, await reply.whole())

    async def _stream_infer(self, call: Call) -> None:
        """Requests run side by side, but start in order, so a `stop` finds the one before it."""
        # Room for as many refusals as requests. A client that reads none is no longer read from.
        room = anyio.Semaphore(2 * self._engine.settings.max_requests)
        try:
            async with anyio.create_task_group() as tasks:
                while True:
                    await room.acquire()
                    if not await tasks.start(self._next, call, room):
                        return
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _next(self, call: Call, room: anyio.Semaphore, task_status: TaskStatus[bool]) -> None:
        """Answer a stream's next request. Reports whether there was one, once it has started."""
        if not (data := await call.receive()):
            task_status.started(False)
            return
        ids: list[str] = []  # an error names its request, if that much could be read

        def read(message: Any) -> Inference:
            ids.append(message.id)
            return _read(message)

        async with AsyncExitStack() as stack:
            stack.callback(room.release)
            held = stack.enter_context(ExitStack())
            try:
                try:
                    request = await call.translate(data, pb.ModelInferRequest, read, held)
                finally:
                    task_status.started(True)
                with collecting() as notices:  # A trailer could not say which request it is about.
                    reply = await self._model.start(request, stack, streams=True)
                del request  # a long reply must not keep the images alive
                held.close()
                await reply.send(partial(_write, call, reply, notices.headers()))
            except EngineError as error:
                if call.metadata.get("triton_grpc_error") == "true":
                    raise  # the client prefers a status, which ends the whole stream
                code, message = status_of(error)
                failed = pb.ModelStreamInferResponse(error_message=f"{code.name}: {message}")
                failed.infer_response.id = "".join(ids)
                failed.infer_response.parameters["triton_final_response"].bool_param = True
                await call.write(failed)


def _read(message: Any) -> Inference:
    tensors = bounded(message.inputs, "inputs", len(INPUTS))
    outputs = bounded(message.outputs, "outputs", len(INPUTS))
    raw = bounded(message.raw_input_contents, "raw_input_contents", len(INPUTS))
    if raw and len(raw) != len(tensors):
        raise InvalidRequestError("needs one entry for each input", "raw_input_contents")
    for part in (message, *tensors, *outputs):
        check_parameters(part.parameters)
    inputs: dict[str, Values] = {}
    for index, tensor in enumerate(tensors):
        contents = getattr(tensor.contents, f"{_CONTENTS[datatype_of(tensor.name)]}_contents")
        if tensor.name in inputs:
            raise InvalidRequestError("is given twice", tensor.name)
        data = memoryview(raw[index]) if raw else contents
        inputs[tensor.name] = read_tensor(tensor.name, tensor.datatype, tensor.shape, data)
    names = [output.name for output in outputs]
    return Inference(message.model_name, message.model_version, message.id, inputs, names)


def _response(reply: Reply, outputs: Outputs) -> Any:
    return pb.ModelInferResponse(
        model_name=reply.model,
        model_version="1",
        id=reply.id,
        outputs=[{"name": name, "datatype": OUTPUTS[name], "shape": [1]} for name in outputs],
        raw_output_contents=[pack(value) for value in outputs.values()],
    )


async def _write(
    call: Call, reply: Reply, notices: dict[str, str], outputs: Outputs, last: bool
) -> None:
    response = _response(reply, outputs)
    for name, value in notices.items():
        response.parameters[name].string_param = value
    response.parameters["triton_final_response"].bool_param = last
    await call.write(pb.ModelStreamInferResponse(infer_response=response))
