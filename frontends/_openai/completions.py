"""`/v1/completions`: prompts without a chat template."""

import codecs

from engine import Engine, InvalidRequestError, Logprob, Output, RawPrompt, SamplingParams
from frontends._openai.envelope import Envelope, encoded, finite
from frontends._openai.fields import (
    SAMPLING,
    Alternatives,
    Fields,
    Json,
    read_fields,
    split_sampling,
    whole_numbers,
)
from frontends._openai.forms import Form, FormFields
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices
from frontends._server.errors import typed
from frontends._server.status import served_name

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _CompletionFields(Fields, frozen=True, kw_only=True):
    prompt: str | list[object]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    sampling, rest = split_sampling(body)
    fields = read_fields(rest, _CompletionFields, {*SAMPLING, *FormFields.__struct_fields__})
    model = served_name(engine, fields.model)
    prompts = _prompts(whole_numbers(fields.prompt))
    check_choices(engine, len(prompts) * fields.n, "n" if fields.n > 1 else "prompt")
    if fields.best_of not in (None, fields.n):
        raise InvalidRequestError("choices are not ranked, so it must equal n", "best_of")
    if fields.echo and fields.logprobs is not None:
        raise InvalidRequestError("the prompt's log-probabilities are not available", "echo")
    if fields.echo and not all(isinstance(prompt, str) for prompt in prompts):
        raise InvalidRequestError("needs a prompt of text, not of token ids", "echo")
    sampling.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    keywords, names = Form(rest, sampling).alone()
    params = SamplingParams(**sampling | keywords, logprobs=fields.logprobs)
    raw, names = [RawPrompt(prompt) for prompt in prompts], names | {"messages": "prompt"}
    job = Job(raw, params, fields.n, fields.stream, fields.options(), names)
    choices = [_Choice(prompt, fields.echo) for prompt in prompts for _ in range(fields.n)]
    return job, Envelope(fields, choices, f"cmpl-{request_id}", "text_completion", model)


def _prompts(given: str | list[object]) -> list[str | list[int]]:
    if not given:
        raise InvalidRequestError("must not be empty", "prompt")
    if isinstance(given, str):
        return [given]
    if isinstance(given[0], int):
        return [typed(given, list[int], "prompt")]
    return list(typed(given, list[str | list[int]], "prompt"))


class _Choice:
    def __init__(self, prompt: str | list[int], echo: bool) -> None:
        text = prompt if isinstance(prompt, str) else ""
        self._echo = text if echo else ""
        self._offset = len(text)  # OpenAI counts from the start of the prompt
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, output: Output) -> Json:
        text, self._echo = self._echo + output.text, ""
        logprobs = output.logprobs and {
            "tokens": [token.token for token in output.logprobs],
            "token_logprobs": [finite(token) for token in output.logprobs],
            "top_logprobs": [encoded(_alternatives(token)) for token in output.logprobs],
            "text_offset": [self._advance(token) for token in output.logprobs],
        }
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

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
