"""Carries what a server knows of a caller to each engine call that it makes for that caller.

Both are context variables, so they reach the tasks that a call starts. They are read on the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from engine._sampling.replies import Replies

T = TypeVar("T")


class RequestScope:
    """Holds the work that the prompts of one request share, such as a compiled grammar."""

    def __init__(self) -> None:
        self.replies: Replies | None = None


current_request: ContextVar[RequestScope | None] = ContextVar("foveal_request", default=None)
current_tenant: ContextVar[str | None] = ContextVar("foveal_tenant", default=None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
