"""Collects the records of the requests that a block of code makes. It runs on the event loop."""

from contextvars import ContextVar
from typing import Self

from engine._api.results import RequestRecord
from engine._api.timing import Interval, Timing, merge_timelines


class Recorder:
    """Records the requests that start within `with Recorder() as recorder`, however they end.

    Tasks that the block starts inherit it. Within another recorder's block, only the inner one
    gets a request. `records` gains an entry when a choice or an input ends.
    """

    def __init__(self) -> None:
        self.records: list[RequestRecord] = []

    def __enter__(self) -> Self:
        self._token = current_recorder.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        current_recorder.reset(self._token)

    def timeline(self) -> list[Interval]:
        """Return the stages of all records as one timeline, which has no overlap and no gap."""
        return merge_timelines([record.timeline for record in self.records])

    def timing(self) -> Timing:
        """Return the seconds in each stage, from the first admission to the last end."""
        return Timing.of(self.timeline())


current_recorder: ContextVar[Recorder | None] = ContextVar("foveal_recorder", default=None)
