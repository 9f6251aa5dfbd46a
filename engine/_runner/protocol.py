"""What the scheduler asks of a device. Importing this does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from engine._api.settings import Settings
from engine._models.step import Embeddings, HostStep, Tile
from engine._ops.paging import KVCacheLayout
from engine._pooling.pooler import HiddenStateQuery, QueryResult
from engine._sampling.sampler import Sample, Sampler

# Waits for the device. An exception in the list fails that sequence alone.
ReadSamples = Callable[[], list[Sample | Exception]]
ReadQueries = Callable[[], Sequence[QueryResult | Exception]]


def max_output_rows(settings: Settings) -> int:
    """Of one step. Drafts may fill it up to 64."""
    wanted = max(settings.max_num_seqs, 64 if settings.num_speculative_tokens else 0)
    return min(wanted, settings.max_num_batched_tokens)


class Encoder(Protocol):
    """A queue of tiles in front of the towers."""

    budget: int  # embeddings that one submission may ask for; always at least a tile for each tower
    towers: int  # that work at once
    cache_bytes: int  # of embeddings that the scheduler may keep for later

    def submit(self, tiles: list[Tile]) -> None: ...

    def pending(self) -> list[str]: ...

    def cancel(self, key: str) -> None: ...

    def poll(self) -> Mapping[str, Embeddings | Exception] | None:
        """Let pending work advance. For each tile that has finished, its result by its key; or
        None if nothing could be done but wait for the device."""


class Runner(Protocol):
    """Whatever one of its calls raises, or its encoder's, is fatal to the engine."""

    num_blocks: int  # in its KV cache
    layout: KVCacheLayout  # of those
    context: int  # the longest sequence
    max_image_tokens: int | None  # in a tile, if the model's largest does not fit in memory
    asynchronous: bool  # whether the device works while the host goes on
    fixed_rows: float  # whose arithmetic takes as long as all else in a step, such as its weights
    min_prefill_tokens: int  # tokens in a step, below which a prefill loses its faster arithmetic
    has_draft_head: bool  # and so takes steps that are `drafting`

    @property
    def encoder(self) -> Encoder: ...

    def execute(self, step: HostStep) -> None:
        """Store the step's keys and values, and compute the logits of its output rows.

        A `MemoryError` is not fatal: the step is then taken as not run, and its states as lost.
        """

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        """Choose a token for each output row of the last step, which had at least one.

        Each sampler has accepted all of its earlier tokens, or is `can_sample_ahead` and stands in
        the rows of the others too. None takes the likeliest token. Once the samples are read, it
        may be called again for the same step.
        """

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        """Read any rows of the last step, output rows or not. It raises no `MemoryError`."""

    def close(self) -> None:
        """Let go of the caches and of all else on the device."""
