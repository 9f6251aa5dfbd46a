"""Reads a request to `/v1/completions`, whose prompts get no chat template, and writes its choices.

`Endpoint` runs this on the event loop, or in a worker thread for a large body or output.
"""

import codecs

from msgspec.structs import replace

from engine import Engine, InvalidRequestError, Logprob, Output, RawPrompt, SamplingParams
from frontends._openai.completion_writer import CompletionWriter
from frontends._openai.fields import (
    GenerationFields,
    Json,
    NumTopLogprobs,
    read_fields,
    read_prompts,
)
from frontends._openai.logprobs import completion_top_logprobs, finite_logprob, prompt_fields
from frontends._openai.sampling import SAMPLING_FIELDS, split_sampling
from frontends._openai.structured_outputs import CONSTRAINT_FIELDS, OutputConstraint
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices, check_repeated_bytes
from frontends._server.status import adapter_option, served_name

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class _CompletionFields(GenerationFields, frozen=True, kw_only=True):
    prompt: str | list[object]
    logprobs: NumTopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    """Return the job that a text completion asks for, and the writer of its reply."""
    sampling, rest = split_sampling(body)
    fields = read_fields(rest, _CompletionFields, {*SAMPLING_FIELDS, *CONSTRAINT_FIELDS})
    model = served_name(engine, fields.model)
    prompts = read_prompts(fields.prompt, "prompt")
    check_choices(engine, len(prompts) * fields.n, "n" if fields.n > 1 else "prompt")
    if fields.best_of not in (None, fields.n):
        raise InvalidRequestError("choices are not ranked, so it must equal n", "best_of")

    include_prompt_logprobs = "prompt_logprobs" in sampling
    has_token_ids = any(isinstance(prompt, list) for prompt in prompts)
    if fields.echo and (fields.logprobs is not None or has_token_ids):
        # These also give the text of a prompt that was sent as token ids.
        sampling.setdefault("prompt_logprobs", fields.logprobs or 0)
    sampling.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    echo_only = fields.echo and sampling["max_tokens"] == 0
    if echo_only:
        sampling["max_tokens"] = 1
    constraint_kwargs, names = OutputConstraint(rest, sampling).sampling_kwargs()
    sampling.update(constraint_kwargs)
    params = SamplingParams(**sampling, logprobs=fields.logprobs)
    check_repeated_bytes(engine, fields.n, _repeated_bytes(prompts, fields.echo, params))

    job = Job(
        prompts=[RawPrompt(prompt) for prompt in prompts],
        params=params,
        n=fields.n,
        streamed=fields.stream,
        options=fields.engine_options() | adapter_option(engine, model),
        names=names | {"messages": "prompt"},
    )
    choice_writers = [
        _TextChoiceWriter(
            prompt,
            fields,
            include_prompt_logprobs=include_prompt_logprobs,
            include_token_ids=params.return_token_ids,
        ).write
        for prompt in prompts
        for _ in range(fields.n)
    ]
    writer_class = _EchoOnlyWriter if echo_only else CompletionWriter
    writer = writer_class(
        fields,
        choice_writers,
        completion_id=f"cmpl-{request_id}",
        object_type="text_completion",
        model=model,
    )
    return job, writer


def _repeated_bytes(prompts: list[str | list[int]], echo: bool, params: SamplingParams) -> int:
    """Estimate the bytes of `echo` and of the prompts' ids, which each choice has a copy of."""
    prompt_bytes = 0
    for prompt in prompts:
        prompt_bytes += len(prompt.encode()) if isinstance(prompt, str) else 4 * len(prompt)
    repeated_bytes = 0
    if echo:
        repeated_bytes += prompt_bytes
    if params.return_token_ids:
        repeated_bytes += 2 * prompt_bytes
    return repeated_bytes


class _EchoOnlyWriter(CompletionWriter):
    """The writer for `echo` with `max_tokens=0`. It drops the one token that the engine makes."""

    def _write_choice(self, index: int, output: Output) -> Json:
        usage = replace(output.usage, completion_tokens=0)
        empty_output = replace(
            output, text="", token_ids=[], logprobs=None, usage=usage, finish_reason="length"
        )
        return super()._write_choice(index, empty_output)


class _TextChoiceWriter:
    """A writer of one choice of a text completion."""

    def __init__(
        self,
        prompt: str | list[int],
        fields: _CompletionFields,
        *,
        include_prompt_logprobs: bool,
        include_token_ids: bool,
    ) -> None:
        self._prompt_text = prompt if isinstance(prompt, str) else ""
        self._echo_pending = fields.echo
        self._include_logprobs = fields.logprobs is not None
        self._include_prompt_logprobs = include_prompt_logprobs
        self._include_token_ids = include_token_ids
        self._offset = len(self._prompt_text)  # OpenAI counts from the start of the prompt.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, output: Output) -> Json:
        """Return the choice's fields for its next output."""
        echoed_text = ""
        echoed_tokens: list[Logprob] = []
        echoed_offsets: list[int] = []
        if self._echo_pending:
            self._echo_pending = False
            echoed_tokens = output.prompt_logprobs or []
            echoed_text, echoed_offsets = self._echo_prompt(echoed_tokens)
        choice: Json = {
            "text": echoed_text + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if self._include_logprobs and (echoed_tokens or output.logprobs):
            new_tokens = output.logprobs or []
            choice["logprobs"] = self._write_logprobs(echoed_tokens, echoed_offsets, new_tokens)
        if self._include_token_ids:
            choice["token_ids"] = output.token_ids
        return choice | prompt_fields(output, self._include_prompt_logprobs)

    def _echo_prompt(self, tokens: list[Logprob]) -> tuple[str, list[int]]:
        """Return the prompt's text, and the offset of each of its tokens in that text."""
        self._offset = 0
        offsets = [self._advance(token) for token in tokens]
        decoded_text = b"".join(token.bytes for token in tokens).decode(errors="replace")
        text = self._prompt_text or decoded_text
        if not text.startswith(decoded_text):
            # A start token was added, or the start was truncated, so the ends are aligned.
            shift = len(text) - len(decoded_text)
            offsets = [max(0, offset + shift) for offset in offsets]
        self._offset = len(text)
        return text, offsets

    def _write_logprobs(
        self, echoed_tokens: list[Logprob], echoed_offsets: list[int], new_tokens: list[Logprob]
    ) -> Json:
        tokens = echoed_tokens + new_tokens
        # A prompt's first token follows nothing, so it has no probability.
        leading_nulls = [None] if echoed_tokens else []
        scored_tokens = tokens[len(leading_nulls) :]
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [*leading_nulls, *map(finite_logprob, scored_tokens)],
            "top_logprobs": [*leading_nulls, *map(completion_top_logprobs, scored_tokens)],
            "text_offset": echoed_offsets + [self._advance(token) for token in new_tokens],
        }

    def _advance(self, token: Logprob) -> int:
        """Move past a token, and return its offset in characters. It may be only a part of one."""
        start = self._offset
        self._offset += len(self._decoder.decode(token.bytes))
        return start
