"""What a sequence wants to know of its own tokens, beside or instead of the next one."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

QueryResult: TypeAlias = list[NDArray[Any]]  # each array has a row for each of its query's


class HiddenStateQuery(msgspec.Struct, frozen=True):
    """Adjacent rows of a step.

    Without `targets`, it reads as their final hidden states. With them, it reads as three arrays:
    the targets and then the `top` likeliest tokens, the log-probabilities of those, and the rank
    of the first target, from 1.
    """

    rows: range
    targets: NDArray[np.int64] | None = None  # [rows, any number]
    top: int = 0


class Pooler(ABC):
    """It asks for each position from `start` to `end` once, in order, on the scheduler thread.

    Those are computed, whatever the prefix cache has. The scheduler moves `start` on.
    """

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end

    @abstractmethod
    def query(self, rows: range) -> HiddenStateQuery:
        """For the rows of the positions from `start` on."""

    @abstractmethod
    def take(self, result: QueryResult) -> bool:
        """Whether that was the last. What it raises fails its sequence alone."""
