"""Carries what a server knows of a caller to each engine call that it makes for that caller.

Both are context variables, so they reach the tasks that a call starts. They are read on the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams

if TYPE_CHECKING:
    from engine._outputs.replies import Replies
    from engine._scheduler.sequence import Sequence

T = TypeVar("T")


class RequestScope:
    """Holds the work that the prompts of one request share, such as a compiled grammar."""

    def __init__(self) -> None:
        self.replies: Replies | None = None
        self._identity = object()  # Sequences hold this, and so keep nothing else alive.
        self._scored = 0

    def add(self, sequences: list[Sequence], params: SamplingParams, most_scored: int) -> None:
        """Count the choices of one more prompt as this request's."""
        for sequence in sequences:
            sequence.request = self._identity
        if params.prompt_logprobs is None:
            return
        self._scored += len(sequences) * len(sequences[0].token_ids) * (1 + params.prompt_logprobs)
        if self._scored > most_scored:
            message = (
                f"a request may have {most_scored:,} log-probabilities of prompts, over all of its "
                "choices and alternatives (one for each KiB of media_memory_bytes)"
            )
            raise InvalidRequestError(message, "prompt_logprobs")


current_request: ContextVar[RequestScope | None] = ContextVar("foveal_request", default=None)
current_tenant: ContextVar[str | None] = ContextVar("foveal_tenant", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
