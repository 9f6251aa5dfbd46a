"""Presents the engine as Triton's one model, to HTTP and gRPC alike. It runs on the event loop."""

from contextlib import AsyncExitStack
from typing import Any

from engine import Engine, InvalidRequestError
from frontends._server.errors import StoppedError, UnknownModelError, renaming
from frontends._server.running_jobs import RunningJobs
from frontends._server.status import VERSION, served_name, state_message
from frontends._triton.reply import TritonReply
from frontends._triton.request import INPUT_BY_FIELD, TritonRequest, build_job, select_outputs
from frontends._triton.tensors import INPUTS, LIST_INPUTS, OUTPUTS

MODEL_VERSION = "1"

_ALIAS = "tensorrt_llm"


class TritonModel:
    """Starts and stops inference requests, and describes the server and its model."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running = RunningJobs(engine)

    def check_name(self, name: str, version: str) -> None:
        """Raise `UnknownModelError` unless this is the served model. The version may be empty."""
        if name not in self._model_names() or version not in ("", MODEL_VERSION):
            served = served_name(self._engine)
            raise UnknownModelError(
                f"the only model is {served!r}, or {_ALIAS!r}, version {MODEL_VERSION}"
            )

    async def start(
        self, request: TritonRequest, stack: AsyncExitStack, *, can_stream: bool
    ) -> TritonReply:
        """Start a request, which runs until `stack` closes.

        `can_stream` says whether the route can send more than one response. A request with the
        input `stop` aborts the running one with the same id instead, and raises `StoppedError`.
        """
        self.check_name(request.model, request.version)
        if request.scalar("stop"):
            if not request.id:
                raise InvalidRequestError("needs the id of the request to cancel", "stop")
            self._running.abort({request.id})
            raise StoppedError
        if request.scalar("streaming") and not can_stream:
            raise InvalidRequestError("needs generate_stream or ModelStreamInfer", "streaming")

        output_names = select_outputs(request)
        with renaming(INPUT_BY_FIELD):
            job = build_job(request, return_logprob="cumulative_logprob" in output_names)
        choices = await self._running.start(request.id, job, stack)
        return TritonReply(request, choices, output_names)

    def server_metadata(self) -> dict[str, Any]:
        """Return the server's name, its version and the extensions that it supports."""
        extensions = ["binary_tensor_data", "generate", "model_configuration", "model_repository"]
        return {"name": "foveal", "version": VERSION, "extensions": extensions}

    def metadata(self, name: str, version: str) -> dict[str, Any]:
        """Return the model's metadata, as KServe defines it."""
        self.check_name(name, version)
        return {
            "name": name,
            "versions": [MODEL_VERSION],
            "platform": "foveal",
            "inputs": [_tensor_metadata(tensor, datatype) for tensor, datatype in INPUTS.items()],
            "outputs": [_tensor_metadata(tensor, datatype) for tensor, datatype in OUTPUTS.items()],
        }

    def config(self, name: str, version: str) -> dict[str, Any]:
        """Return the model's configuration, as Triton's extension defines it."""
        self.check_name(name, version)
        inputs = [
            {**_tensor_config(tensor, datatype), "optional": tensor != "text_input"}
            for tensor, datatype in INPUTS.items()
        ]
        return {
            "name": name,
            "platform": "foveal",
            "backend": "foveal",
            "max_batch_size": 0,
            "model_transaction_policy": {"decoupled": True},
            "input": inputs,
            "output": [_tensor_config(tensor, datatype) for tensor, datatype in OUTPUTS.items()],
        }

    def repository_index(self, only_ready: bool) -> list[dict[str, str]]:
        """Return the model's state under each of its names."""
        if self._engine.check_health():
            status = {"state": "READY"}
        elif only_ready:
            return []
        else:
            status = {"state": "UNAVAILABLE", "reason": state_message(self._engine)}
        return [{"name": name, "version": MODEL_VERSION, **status} for name in self._model_names()]

    def _model_names(self) -> list[str]:
        names = [*self._engine.settings.served_model_names, _ALIAS]
        return list(dict.fromkeys(names))


def _declared_shape(name: str) -> list[int]:
    """Return the shape that we declare for a tensor, in which -1 means any length."""
    if name in LIST_INPUTS or name in OUTPUTS or name == "text_input":
        return [-1]
    return [1]


def _tensor_metadata(name: str, datatype: str) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": _declared_shape(name)}


def _tensor_config(name: str, datatype: str) -> dict[str, Any]:
    type_name = "STRING" if datatype == "BYTES" else datatype
    return {"name": name, "data_type": f"TYPE_{type_name}", "dims": _declared_shape(name)}
