"""Writes log-probabilities in the shape that each route gives them.

A token has up to 21 entries, so each token's are encoded at once. The writers call this, on the
event loop for a streamed chunk and in a worker thread for a prompt or a whole reply.
"""

import msgspec

from engine import Logprob, Output
from frontends._openai.fields import Json
from frontends._openai.writer import pre_encoded

_MIN_LOGPROB = -9999


def finite_logprob(token: Logprob) -> float:
    """Return the token's log-probability with a floor, as JSON has no minus infinity."""
    return max(token.logprob, _MIN_LOGPROB)


def chat_logprob(token: Logprob) -> msgspec.Raw:
    """Return a token's entry in the `logprobs` of a chat or a response."""
    entry = _chat_entry(token)
    entry["top_logprobs"] = [_chat_entry(candidate) for candidate in token.top]
    return pre_encoded(entry)


def _chat_entry(token: Logprob) -> Json:
    return {"token": token.token, "logprob": finite_logprob(token), "bytes": list(token.bytes)}


def completion_top_logprobs(token: Logprob) -> msgspec.Raw:
    """Return a token's entry in a text completion's `top_logprobs`, with the chosen token in it.

    The keys are texts. Tokens that are parts of characters all read alike, so the likeliest stays.
    """
    by_text: dict[str, float] = {}
    for candidate in (*token.top, token):
        by_text.setdefault(candidate.token, finite_logprob(candidate))
    return pre_encoded(by_text)


def prompt_fields(output: Output, with_logprobs: bool = True) -> Json:
    """Return vLLM's fields about the prompt, which only a choice's first output carries."""
    fields: Json = {}
    if output.prompt_token_ids:
        fields["prompt_token_ids"] = output.prompt_token_ids
    if output.prompt_logprobs and with_logprobs:
        # The first token follows nothing, so it has no probability.
        fields["prompt_logprobs"] = [None, *map(_prompt_logprob, output.prompt_logprobs[1:])]
    return fields


def _prompt_logprob(token: Logprob) -> msgspec.Raw:
    by_token_id: dict[int, Json] = {}
    for candidate in (token, *token.top):
        entry = {
            "logprob": finite_logprob(candidate),
            "rank": candidate.rank,
            "decoded_token": candidate.token,
        }
        by_token_id.setdefault(candidate.token_id, entry)
    return pre_encoded(by_token_id)
