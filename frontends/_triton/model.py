"""The one model, as Triton's clients see it over HTTP and gRPC alike."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from engine import Engine, InvalidRequestError, Output, RawPrompt, SamplingParams
from frontends._server.choices import Choices, Job, NamedJobs
from frontends._server.errors import StoppedError, UnknownModelError, renaming
from frontends._server.status import VERSION, reason, served_name
from frontends._triton.tensors import INPUTS, LISTS, OUTPUTS, Values

Outputs = dict[str, str | float]

_ALIAS = "tensorrt_llm"
_MAX_TOKENS = 32  # that backend's default
_SAMPLING = ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty", "seed")
_NAMES = {name: f"sampling_param_{name}" for name in (*_SAMPLING, "max_tokens", "stop")}
_NAMES |= {"messages[0].content": "image_url", "n": "sampling_param_best_of"}
_NAMES |= dict.fromkeys(("messages", "prompt"), "text_input")
# These choose an encoding or give a hint to the scheduler. None changes what is generated.
_PARAMETERS = frozenset(
    {"binary_data", "binary_data_size", "binary_data_output", "priority", "timeout"}
    | {"triton_enable_empty_final_response", "sequence_id", "sequence_start", "sequence_end"}
)


class Inference(msgspec.Struct, frozen=True):
    """A request, out of its encoding. No `outputs` means all that the inputs ask for."""

    model: str
    version: str
    id: str
    inputs: Mapping[str, Values]
    outputs: Sequence[str] = ()

    def value(self, name: str, default: Any = None) -> Any:
        return self.inputs.get(name, [default])[0]


def check_parameters(names: Iterable[str]) -> None:
    for name in names:
        if name not in _PARAMETERS:
            raise InvalidRequestError(f"the parameter {name[:60]!r} is not supported")


class Reply:
    """The responses to one request. It keeps none of the images."""

    def __init__(self, request: Inference, choices: Choices, names: Sequence[str]) -> None:
        self.model, self.id = request.model, request.id
        self._choices = choices
        self._names = names
        echo = not request.value("sampling_param_exclude_input_from_output")
        self._text: str = request.value("text_input") if echo else ""
        self._logprob = 0.0

    async def whole(self) -> Outputs:
        outputs = await self._choices.read_all()
        if any(output.finish_reason == "abort" for output in outputs):
            raise StoppedError
        return self._add(max(outputs, key=_logprob))

    async def send(self, write: Callable[[Outputs, bool], Awaitable[None]]) -> None:
        """Hand `write` each response, and whether it is the last."""
        if self._choices.streamed:
            await self._choices.relay(
                lambda _, output: write(self._add(output), bool(output.finish_reason))
            )
        else:
            await write(await self.whole(), True)

    def _add(self, output: Output) -> Outputs:
        """As in the llmapi backend, text is cumulative, and no reason is the string "None"."""
        self._text += output.text
        self._logprob += _logprob(output)
        finish, stop = output.finish_reason, output.stop_reason
        outputs: Outputs = {
            "text_output": self._text,
            "finish_reason": "cancelled" if finish == "abort" else str(finish),
            "stop_reason": stop if isinstance(stop, str) else "None",
            "cumulative_logprob": self._logprob,
        }
        return {name: outputs[name] for name in self._names}


def _logprob(output: Output) -> float:
    return sum(token.logprob for token in output.logprobs or ())


class Model:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running = NamedJobs(engine)

    def check_name(self, name: str, version: str) -> None:
        ours = served_name(self._engine)
        names = (*self._engine.settings.served_model_names, _ALIAS)
        if name not in names or version not in ("", "1"):
            raise UnknownModelError(f"the only model is {ours!r}, or {_ALIAS!r}, version 1")

    async def start(self, request: Inference, stack: AsyncExitStack, *, streams: bool) -> Reply:
        """It runs until `stack` closes. `streams` says whether many responses can be sent."""
        self.check_name(request.model, request.version)
        if request.value("stop"):
            if not request.id:
                raise InvalidRequestError("needs the id of the request to cancel", "stop")
            self._running.abort({request.id})
            raise StoppedError
        if request.value("streaming") and not streams:
            raise InvalidRequestError("needs generate_stream or ModelStreamInfer", "streaming")
        names = _output_names(request)
        with renaming(_NAMES):
            job = _job(request, scored="cumulative_logprob" in names)
        return Reply(request, await self._running.start(request.id, job, stack), names)

    def server_metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "generate", "model_configuration", "model_repository"]
        return {"name": "foveal", "version": VERSION, "extensions": extensions}

    def metadata(self, name: str, version: str) -> dict[str, Any]:
        self.check_name(name, version)
        return {
            "name": name,
            "versions": ["1"],
            "platform": "foveal",
            "inputs": [{"name": n, "datatype": t, "shape": _dims(n)} for n, t in INPUTS.items()],
            "outputs": [{"name": n, "datatype": t, "shape": [-1]} for n, t in OUTPUTS.items()],
        }

    def config(self, name: str, version: str) -> dict[str, Any]:
        self.check_name(name, version)
        return {
            "name": name,
            "platform": "foveal",
            "backend": "foveal",
            "max_batch_size": 0,
            "model_transaction_policy": {"decoupled": True},
            "input": [_entry(n, t) | {"optional": n != "text_input"} for n, t in INPUTS.items()],
            "output": [_entry(n, t) for n, t in OUTPUTS.items()],
        }

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        status = {"state": "READY"}
        if not self._engine.check_health():
            if only_ready:
                return []
            status = {"state": "UNAVAILABLE", "reason": reason(self._engine)}
        names = dict.fromkeys((*self._engine.settings.served_model_names, _ALIAS))
        return [{"name": name, "version": "1", **status} for name in names]


def _dims(name: str) -> list[int]:
    return [-1] if name in (*LISTS, *OUTPUTS, "text_input") else [1]


def _entry(name: str, datatype: str) -> dict[str, Any]:
    kind = "STRING" if datatype == "BYTES" else datatype
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": _dims(name)}


def _output_names(request: Inference) -> list[str]:
    for name in request.outputs:
        if name not in OUTPUTS:
            raise InvalidRequestError(f"there is no output {name[:60]!r}")
    return list(dict.fromkeys(request.outputs)) or [
        name for name in OUTPUTS if name == "text_output" or request.value(f"return_{name}")
    ]


def _job(request: Inference, scored: bool) -> Job:
    if (text := request.value("text_input")) is None:
        raise InvalidRequestError("is needed", "text_input")
    if request.value("sampling_param_return_perf_metrics"):
        raise InvalidRequestError("is not supported", "sampling_param_return_perf_metrics")
    best_of = request.value("sampling_param_best_of", 1)
    if best_of > 1 and request.value("streaming"):
        raise InvalidRequestError("must be 1 when streaming", "sampling_param_best_of")
    sampling = {name: request.value(f"sampling_param_{name}") for name in _SAMPLING}
    if all(sampling[name] is None for name in ("temperature", "top_k", "top_p")):
        sampling["temperature"] = 0  # as in that backend
    params = SamplingParams(
        **{name: value for name, value in sampling.items() if value is not None},
        max_tokens=request.value("sampling_param_max_tokens", _MAX_TOKENS),
        stop=request.inputs.get("sampling_param_stop", ()),
        logprobs=0 if scored or best_of > 1 else None,
    )
    images = [{"type": "image", "image": url} for url in request.inputs.get("image_url", ())]
    chat = [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]
    streamed = request.value("streaming", False)
    return Job([chat if images else RawPrompt(text)], params, best_of, streamed, names=_NAMES)
