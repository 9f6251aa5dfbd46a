"""Translates SMG's `GenerateRequest` into a job, in a worker thread, once the model is loaded."""

from typing import Any

from engine import InvalidRequestError, Preprocessed, RawPrompt, SamplingParams
from frontends._server.choices import Job
from frontends._server.grpc.constraints import read_constraint
from frontends._server.grpc.messages import bounded_list
from frontends._smg.media import read_media_ref, read_preprocessed

_OPTIONAL_SAMPLING_FIELDS = ("temperature", "max_tokens", "seed", "logprobs")


def read_request(request: Any, max_model_len: int) -> Job:
    """Return the job for a `GenerateRequest`, or refuse the features that we do not support."""
    for name in ("kv_transfer_params", "kv_transfer_params_json"):
        if request.HasField(name):
            raise InvalidRequestError("prefill and decode cannot be served apart", name)
    if request.data_parallel_rank:
        raise InvalidRequestError("the only rank is 0", "data_parallel_rank")
    prompt = _read_prompt(request, max_model_len)
    params = _read_sampling_params(request.sampling_params)
    n = request.sampling_params.n or 1
    # Only what comes through this service is published, as the events hold a prompt's tokens.
    options = {"publish_kv_events": True}
    return Job(prompts=[prompt], params=params, n=n, streamed=request.stream, options=options)


def _read_sampling_params(sampling: Any) -> SamplingParams:
    for name in ("prompt_logprobs", "truncate_prompt_tokens"):
        if sampling.HasField(name):
            raise InvalidRequestError("is not supported", name)
    optional = {
        name: getattr(sampling, name)
        for name in _OPTIONAL_SAMPLING_FIELDS
        if sampling.HasField(name)
    }
    return SamplingParams(
        **optional,
        **read_constraint(sampling, "constraint"),
        # The gateway has filled in the checkpoint's defaults, so a zero means "off".
        top_p=sampling.top_p or 1,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty or 1,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        min_tokens=sampling.min_tokens,
        ignore_eos=sampling.ignore_eos,
        stop=bounded_list(sampling.stop, "stop"),
        stop_token_ids=bounded_list(sampling.stop_token_ids, "stop_token_ids"),
        logit_bias=dict(bounded_list(sampling.logit_bias.items(), "logit_bias")) or None,
    )


def _read_prompt(request: Any, max_model_len: int) -> RawPrompt | Preprocessed:
    """Return the prompt, which is text, token ids with URLs, or token ids with tensors."""
    batches = [request.mm_inputs] if request.HasField("mm_inputs") else []
    batches += bounded_list(request.extra_mm_inputs, "extra_mm_inputs")
    references = bounded_list(request.media_refs.items, "media_refs")
    if batches and references:
        raise InvalidRequestError("cannot be sent together with mm_inputs", "media_refs")
    if not request.HasField("tokenized"):
        if batches or references or not request.HasField("text"):
            raise InvalidRequestError("is needed, or for a prompt without media, text", "tokenized")
        return RawPrompt(request.text, templated=True)

    token_ids = bounded_list(request.tokenized.input_ids, "input_ids", max_model_len)
    if batches:
        return Preprocessed(token_ids, read_preprocessed(batches, token_ids))
    media = [read_media_ref(reference) for reference in references]
    return RawPrompt(token_ids, media, templated=True)
