"""`/v1/completions`: prompts without a chat template."""

import codecs

from msgspec.structs import replace

from engine import Engine, InvalidRequestError, Logprob, Output, RawPrompt, SamplingParams
from frontends._openai.completion_writer import CompletionWriter, about_prompt, encoded, finite
from frontends._openai.fields import (
    SAMPLING,
    Alternatives,
    GenerationFields,
    Json,
    read_fields,
    read_prompts,
    split_sampling,
)
from frontends._openai.structured_outputs import ConstraintFields, OutputConstraint
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices, check_repeated
from frontends._server.status import adapter_option, served_name

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _CompletionFields(GenerationFields, frozen=True, kw_only=True):
    prompt: str | list[object]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    sampling, rest = split_sampling(body)
    fields = read_fields(rest, _CompletionFields, {*SAMPLING, *ConstraintFields.__struct_fields__})
    model = served_name(engine, fields.model)
    prompts = read_prompts(fields.prompt, "prompt")
    check_choices(engine, len(prompts) * fields.n, "n" if fields.n > 1 else "prompt")
    if fields.best_of not in (None, fields.n):
        raise InvalidRequestError("choices are not ranked, so it must equal n", "best_of")
    scored = "prompt_logprobs" in sampling
    if fields.echo and (fields.logprobs is not None or not all(type(p) is str for p in prompts)):
        sampling.setdefault("prompt_logprobs", fields.logprobs or 0)  # they also spell token ids
    silent = sampling.setdefault("max_tokens", _DEFAULT_MAX_TOKENS) == 0 and fields.echo
    if silent:
        sampling["max_tokens"] = 1
    keywords, names = OutputConstraint(rest, sampling).alone()
    params = SamplingParams(**sampling | keywords, logprobs=fields.logprobs)
    check_repeated(engine, fields.n, _repeated_bytes(prompts, fields.echo, params))
    raw, names = [RawPrompt(prompt) for prompt in prompts], names | {"messages": "prompt"}
    options = fields.options() | adapter_option(engine, model)
    job = Job(raw, params, fields.n, fields.stream, options, names)
    shown = (fields, scored, params.return_token_ids)
    choices = [_Choice(prompt, *shown) for prompt in prompts for _ in range(fields.n)]
    writer = _PromptsOnly if silent else CompletionWriter
    return job, writer(fields, choices, f"cmpl-{request_id}", "text_completion", model)


def _repeated_bytes(prompts: list[str | list[int]], echo: bool, params: SamplingParams) -> int:
    """Estimate the bytes of `echo` and of the prompts' ids, which each choice has a copy of."""
    size = sum(len(each.encode()) if isinstance(each, str) else 4 * len(each) for each in prompts)
    return (size if echo else 0) + (2 * size if params.return_token_ids else 0)


class _PromptsOnly(CompletionWriter):
    """For an `echo` with no `max_tokens`. The engine always makes one token, which is dropped."""

    def _shown(self, output: Output) -> Output:
        usage = replace(output.usage, completion_tokens=0)
        return replace(
            output, text="", token_ids=[], logprobs=None, usage=usage, finish_reason="length"
        )


class _Choice:
    def __init__(
        self, prompt: str | list[int], fields: _CompletionFields, scored: bool, with_ids: bool
    ) -> None:
        self._prompt = prompt if isinstance(prompt, str) else None
        self._echo, self._with_logprobs = fields.echo, fields.logprobs is not None
        self._scored, self._with_ids = scored, with_ids
        self._offset = len(self._prompt or "")  # OpenAI counts from the start of the prompt
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, output: Output) -> Json:
        text, echoed, offsets = "", [], []
        if self._echo:
            echoed, self._echo, self._offset = output.prompt_logprobs or [], False, 0
            offsets = list(map(self._advance, echoed))
            spelt = b"".join(each.bytes for each in echoed).decode(errors="replace")
            text = self._prompt or spelt
            if not text.startswith(spelt):  # a start token was added, or the start was cut off
                offsets = [max(0, at + len(text) - len(spelt)) for at in offsets]
            self._offset = len(text)
        choice: Json = {
            "text": text + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if self._with_logprobs and (tokens := echoed + (output.logprobs or [])):
            first = len(echoed[:1])  # a prompt's first token follows nothing
            choice["logprobs"] = {
                "tokens": [token.token for token in tokens],
                "token_logprobs": [*[None] * first, *map(finite, tokens[first:])],
                "top_logprobs": [
                    *[None] * first,
                    *map(encoded, map(_alternatives, tokens[first:])),
                ],
                "text_offset": offsets + list(map(self._advance, output.logprobs or ())),
            }
        ids = {"token_ids": output.token_ids} if self._with_ids else {}
        return choice | ids | about_prompt(output, self._scored)

    def _advance(self, token: Logprob) -> int:
        """Where the token starts, in characters. It may be only a part of one."""
        start = self._offset
        self._offset += len(self._decoder.decode(token.bytes))
        return start


def _alternatives(token: Logprob) -> dict[str, float]:
    """With the chosen token. Parts of characters all read alike, and the likeliest stands."""
    found: dict[str, float] = {}
    for other in (*token.top, token):
        found.setdefault(other.token, finite(other))
    return found
