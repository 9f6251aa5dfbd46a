"""What `foveal convert` needs of a model, whether that runs in this process or on a server."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from engine import SamplingParams


class Question(NamedTuple):
    """A request about one image."""

    png: bytes
    prompt: str
    params: SamplingParams


class Reply(NamedTuple):
    """A reply has no finish reason if its caller has ended it."""

    text: str
    finish_reason: str | None
    num_tokens: int


class Model(Protocol):
    """Both methods raise `EngineError`, and `UnavailableError` if no other page would succeed."""

    name: str
    max_model_len: int | None
    max_concurrent_pages: int

    async def count_tokens(self, text: str) -> int:
        """Return the number of tokens in a prompt that has this text, and a fixed part."""

    async def answer(self, question: Question, should_end: Callable[[str], bool]) -> Reply:
        """Return the reply. It is ended early once `should_end` accepts the text so far."""
