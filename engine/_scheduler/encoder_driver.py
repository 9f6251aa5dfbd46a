"""Feeds the media encoder with the tiles that sequences lack. It runs on the scheduler thread."""

import time
from collections.abc import Callable
from enum import Enum, auto

from engine._runner.protocol import Encoder
from engine._scheduler.outcomes import OutcomeQueue
from engine._scheduler.scheduler import Scheduler


class EncoderProgress(Enum):
    """What one call of `EncoderDriver.advance` has achieved."""

    NONE = auto()  # There is no tile to encode, or nothing to do but wait for the device.
    WORKED = auto()
    TILES_ENDED = auto()


class EncoderDriver:
    """Keeps one batch of tiles in the encoder at a time. `on_encoded` gets each tile's seconds."""

    def __init__(
        self,
        encoder: Encoder,
        scheduler: Scheduler,
        outcomes: OutcomeQueue,
        on_encoded: Callable[[float], None],
    ) -> None:
        self.num_encoded_tiles = 0
        self._encoder = encoder
        self._scheduler = scheduler
        self._outcomes = outcomes
        self._on_encoded = on_encoded
        self._submitted_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._encoder.pending())

    def cancel_abandoned_tiles(self) -> None:
        """Stop the work on tiles whose sequences have all been aborted."""
        for mm_hash in self._encoder.pending():
            if not self._scheduler.is_awaited(mm_hash):
                self._encoder.cancel(mm_hash)

    def advance(self) -> EncoderProgress:
        """Submit the next tiles if the encoder has none, and let it do a slice of work."""
        if not self.busy:
            tiles = self._scheduler.schedule_tiles(
                self._encoder.token_budget, self._encoder.num_towers
            )
            if not tiles:
                return EncoderProgress.NONE
            self._encoder.submit(tiles)
            self._submitted_at = time.monotonic()
        results = self._encoder.poll()
        if results is None:
            return EncoderProgress.NONE
        for mm_hash, result in results.items():
            if isinstance(result, Exception):
                self._outcomes.fail(self._scheduler.sequences_awaiting(mm_hash), result)
            else:
                self._scheduler.finish_tile(mm_hash, result)
                self._on_encoded(time.monotonic() - self._submitted_at)
                self.num_encoded_tiles += 1
        return EncoderProgress.TILES_ENDED if results else EncoderProgress.WORKED
