"""What stands in a list of results for an item that failed. Any thread may read it."""

from typing import NoReturn

import msgspec

from engine._api.errors import EngineError
from engine._api.results import Embedding, Output

_RESULT_FIELDS = {*Output.__struct_fields__, *Embedding.__struct_fields__}


class Failure(msgspec.Struct, frozen=True):
    """Takes the place of the result of the item at `index`, which failed with `error`.

    Reading a field of a result from it, such as `text`, raises, so it cannot pass for an answer.
    """

    index: int
    error: EngineError

    def __getattr__(self, name: str) -> NoReturn:
        if name in _RESULT_FIELDS:
            raise EngineError(f"item {self.index} has no {name}: {self.error}") from self.error
        raise AttributeError(f"'Failure' object has no attribute {name!r}")
