"""Translates a Triton request into a job, on the event loop, for HTTP and gRPC alike."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import msgspec

from engine import InvalidRequestError, RawPrompt, SamplingParams
from frontends._server.choices import Job
from frontends._triton.tensors import OUTPUTS, TensorValues

# This is the default of TensorRT-LLM's llmapi backend.
_DEFAULT_MAX_TOKENS = 32
_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)
# This maps the engine's name for a field to Triton's input.
INPUT_BY_FIELD = MappingProxyType(
    {
        **{field: f"sampling_param_{field}" for field in _SAMPLING_FIELDS},
        "max_tokens": "sampling_param_max_tokens",
        "stop": "sampling_param_stop",
        "n": "sampling_param_best_of",
        "messages[0].content": "image_url",
        "messages": "text_input",
        "prompt": "text_input",
    }
)
# These choose an encoding or give a hint to the scheduler. None changes what is generated.
_ACCEPTED_PARAMETERS = frozenset(
    {
        "binary_data",
        "binary_data_size",
        "binary_data_output",
        "priority",
        "timeout",
        "triton_enable_empty_final_response",
        "sequence_id",
        "sequence_start",
        "sequence_end",
    }
)


class TritonRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Holds a decoded inference request. If `outputs` is empty, the inputs choose the outputs."""

    model: str
    version: str
    id: str
    inputs: Mapping[str, TensorValues]
    outputs: Sequence[str] = ()

    def scalar(self, name: str, default: Any = None) -> Any:
        """Return the only value of an input, or `default` if the request lacks that input."""
        if name not in self.inputs:
            return default
        return self.inputs[name][0]


def check_parameters(names: Iterable[str]) -> None:
    """Refuse any entry of a `parameters` map that we do not support."""
    for name in names:
        if name not in _ACCEPTED_PARAMETERS:
            raise InvalidRequestError(f"the parameter {name[:60]!r} is not supported")


def select_outputs(request: TritonRequest) -> list[str]:
    """Return the outputs that the request lists, or else those that its inputs turn on."""
    for name in request.outputs:
        if name not in OUTPUTS:
            raise InvalidRequestError(f"there is no output {name[:60]!r}")
    if request.outputs:
        return list(dict.fromkeys(request.outputs))
    return [name for name in OUTPUTS if name == "text_output" or request.scalar(f"return_{name}")]


def build_job(request: TritonRequest, return_logprob: bool) -> Job:
    """Return the job for a request. It has a choice for each of the `best_of` candidates."""
    text = request.scalar("text_input")
    if text is None:
        raise InvalidRequestError("is needed", "text_input")
    if request.scalar("sampling_param_return_perf_metrics"):
        raise InvalidRequestError("is not supported", "sampling_param_return_perf_metrics")
    best_of = request.scalar("sampling_param_best_of", 1)
    streamed = request.scalar("streaming", False)
    if best_of > 1 and streamed:
        raise InvalidRequestError("must be 1 when streaming", "sampling_param_best_of")

    # Candidates are ranked by their log probabilities.
    params = _sampling_params(request, needs_logprobs=return_logprob or best_of > 1)
    prompt = _prompt(text, request.inputs.get("image_url", ()))
    return Job(prompts=[prompt], params=params, n=best_of, streamed=streamed, names=INPUT_BY_FIELD)


def _sampling_params(request: TritonRequest, needs_logprobs: bool) -> SamplingParams:
    sampling: dict[str, Any] = {}
    for field in _SAMPLING_FIELDS:
        value = request.scalar(INPUT_BY_FIELD[field])
        if value is not None:
            sampling[field] = value
    if not any(field in sampling for field in ("temperature", "top_k", "top_p")):
        sampling["temperature"] = 0  # The llmapi backend is greedy by default.
    return SamplingParams(
        **sampling,
        max_tokens=request.scalar("sampling_param_max_tokens", _DEFAULT_MAX_TOKENS),
        stop=request.inputs.get("sampling_param_stop", ()),
        logprobs=0 if needs_logprobs else None,
    )


def _prompt(text: str, image_urls: Sequence[str]) -> RawPrompt | list[dict[str, Any]]:
    """Return the text as a raw prompt, or as a chat of one user message if there are images."""
    if not image_urls:
        return RawPrompt(text)
    content = [{"type": "image", "image": url} for url in image_urls]
    content.append({"type": "text", "text": text})
    return [{"role": "user", "content": content}]
