"""Defines how a sequence reads the hidden states of its prompt, beside or instead of sampling.

The scheduler thread calls a pooler, and a runner answers its queries.
"""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

QueryResult: TypeAlias = list[NDArray[Any]]  # Each array has a row for each row of its query.


class HiddenStateQuery(msgspec.Struct, frozen=True):
    """Asks about adjacent rows of a step.

    Without `targets`, the result is one array: the rows' final hidden states. With them, it is
    three arrays:

    1. The token ids of the targets, followed by those of the `top` likeliest tokens.
    2. The log-probabilities of those tokens.
    3. The rank of the first target among all tokens, from 1.
    """

    rows: range
    targets: NDArray[np.int64] | None = None  # Its shape is [rows, any number of tokens].
    top: int = 0


class Pooler(ABC):
    """Asks about each position from `start` to `end` once, in order, and gathers the results.

    Those positions are computed, whatever the prefix cache has. The scheduler advances `start`.
    """

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end

    @abstractmethod
    def query(self, rows: range) -> HiddenStateQuery:
        """Return the query for these rows of a step, which hold the positions from `start` on."""

    @abstractmethod
    def take(self, result: QueryResult) -> bool:
        """Take in a query's result, and return whether it was the last one.

        An exception that this raises fails only the pooler's own sequence.
        """
