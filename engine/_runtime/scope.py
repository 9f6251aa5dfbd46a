"""Carries what a server knows of a caller to each engine call that it makes for that caller.

That is the request and the tenant. Both are context variables, so they reach the tasks that a call
starts. They are read on the event loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams

if TYPE_CHECKING:
    from engine._models.adapter_identity import Adapter
    from engine._outputs.replies import ReplyFactory
    from engine._scheduler.sequence import Sequence

T = TypeVar("T")


class RequestScope:
    """Holds the work that the prompts of one request share, such as a compiled grammar."""

    def __init__(self) -> None:
        self.replies: ReplyFactory | None = None
        # Its later prompts get the same adapter, even if that is unloaded or replaced meanwhile.
        self.adapters: dict[str, Adapter] = {}
        self._identity = object()  # Sequences hold this, and so keep nothing else alive.
        self._num_prompt_logprobs = 0

    def add_prompt(
        self, sequences: list[Sequence], params: SamplingParams, max_prompt_logprobs: int
    ) -> None:
        """Count the choices of one more prompt as this request's, and bound their logprobs."""
        for sequence in sequences:
            sequence.request = self._identity
        if params.prompt_logprobs is None:
            return
        logprobs_per_choice = len(sequences[0].token_ids) * (1 + params.prompt_logprobs)
        self._num_prompt_logprobs += len(sequences) * logprobs_per_choice
        if self._num_prompt_logprobs > max_prompt_logprobs:
            message = (
                f"a request may have {max_prompt_logprobs:,} log-probabilities of prompts, over "
                "all of its choices and alternatives (one for each KiB of media_memory_bytes)"
            )
            raise InvalidRequestError(message, "prompt_logprobs")


current_request: ContextVar[RequestScope | None] = ContextVar("foveal_request", default=None)
current_tenant: ContextVar[str | None] = ContextVar("foveal_tenant", default=None)


@contextmanager
def set_within(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
