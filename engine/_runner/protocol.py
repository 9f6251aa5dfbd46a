"""The interface between the scheduler and a device.

A `Runner` computes steps, like vLLM's model runner. It gets each step as plain arrays, and never
sees a request. Its `Encoder` turns tiles of media into embeddings. Three classes are runners:
`CpuRunner`, `CudaRunner`, and `Leader`, which wraps one of the two for tensor parallelism.

Only the scheduler thread calls a runner, and importing this module does not import torch.

A call that starts work returns a function that waits for its result. So a GPU can compute one step
while the host reads the tokens of the step before:

    runner.execute(first_step)              # Launch the forward pass.
    read_samples = runner.sample(samplers)  # Queue the sampling behind it.
    runner.execute(second_step)             # Its input tokens are still on the device.
    samples = read_samples()                # Wait for the tokens of the first step.

On a CPU, each call has finished its work when it returns, and the same loop would gain nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from engine._api.settings import Settings
from engine._models.step import Embeddings, HostStep, Tile
from engine._ops.paging import KVCacheLayout
from engine._pooling.pooler import HiddenStateQuery, QueryResult
from engine._sampling.sampler import Sample, Sampler

if TYPE_CHECKING:
    from engine._models.adapters.store import AdapterWeights

# These functions wait for the device, and return a result for each sampler or query, in order.
# An exception in place of a result fails that sequence alone.
ReadSamples = Callable[[], list[Sample | Exception]]
ReadQueries = Callable[[], Sequence[QueryResult | Exception]]

# This maps the `mm_hash` of each finished tile to its embeddings, or to the reason that it failed.
TileResults = Mapping[str, Embeddings | Exception]

_OUTPUT_ROWS_WITH_DRAFTS = 64


def max_output_rows(settings: Settings) -> int:
    """Return the largest number of rows whose logits one step may ask for.

    A sequence needs one such row, and one more for each of its draft tokens. Drafts may fill a step
    up to 64 output rows, even if `max_num_seqs` is lower.
    """
    num_rows = settings.max_num_seqs
    if settings.num_speculative_tokens:
        num_rows = max(num_rows, _OUTPUT_ROWS_WITH_DRAFTS)
    return min(num_rows, settings.max_num_batched_tokens)


class Encoder(Protocol):
    """A queue of tiles in front of the towers, which are the model's image and audio encoders.

    The scheduler submits a batch of tiles, and polls between steps until none is pending. A poll
    does only a slice of the work, so a large image does not hold up the running decodes.
    """

    token_budget: int
    """A batch may have this many tokens. One tile for each tower is allowed even if it has more."""

    num_towers: int
    """This many copies of the towers work at once, one on each rank."""

    cache_bytes: int
    """The scheduler may keep this many bytes of embeddings for later requests."""

    def submit(self, tiles: list[Tile]) -> None:
        """Add a batch of tiles to the queue, without waiting for them."""

    def pending(self) -> list[str]:
        """Return the `mm_hash` of each submitted tile that is neither finished nor cancelled."""

    def cancel(self, mm_hash: str) -> None:
        """Drop a pending tile. The other tiles of its batch are still encoded."""

    def poll(self) -> TileResults | None:
        """Advance the pending work, and return the results of the tiles that have finished.

        An empty mapping means that the work has advanced, but no tile has finished. None means that
        there was nothing to do but wait for the device. Call this only while a tile is pending.
        """


class Runner(Protocol):
    """Computes steps on a device, on which it owns the KV cache.

    An exception from one of its methods, or from one of its encoder's, is fatal to the engine. Only
    a `MemoryError` from `execute` or `add_adapter` leaves the engine running.
    """

    num_blocks: int
    """The KV cache has this many blocks for the scheduler to allocate."""

    layout: KVCacheLayout
    """This says how the model's layers share those blocks."""

    max_model_len: int
    """A sequence may have this many tokens. It is the `max_model_len` that is in effect."""

    max_image_tokens: int | None
    """A tile may have this many tokens. It is None if the model's largest tile fits in memory."""

    asynchronous: bool
    """This is true if the device goes on working after a call has returned, as a GPU does."""

    fixed_rows: float
    """A step's fixed cost, such as reading the weights, equals the arithmetic of this many rows."""

    has_draft_head: bool
    """This is true if the model has an MTP head, and so takes steps that are `drafting`."""

    @property
    def encoder(self) -> Encoder:
        """Return the queue in front of the model's towers."""

    def execute(self, step: HostStep) -> None:
        """Run the forward pass, which fills the step's KV cache blocks and its output rows' logits.

        After a `MemoryError`, the step counts as not run, and its recurrent states as lost.
        """

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        """Start to choose a token for each output row of the last step, which must have one.

        `samplers` has an entry for each output row, and None takes the likeliest token. A sampler
        must have accepted all the earlier tokens of its sequence, unless it `can_sample_ahead`.
        Such a sampler also stands in the rows of the tokens that it has yet to accept.

        Once the samples have been read, this may be called again for the same step.
        """

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        """Start to read hidden states or log-probabilities at any rows of the last step.

        They need not be output rows. This raises no `MemoryError`.
        """

    def add_adapter(self, number: int, weights: "AdapterWeights") -> None:
        """Put a LoRA adapter on the device, for the steps and tiles that have its number.

        After a `MemoryError`, nothing has changed on any rank.
        """

    def remove_adapter(self, number: int) -> None:
        """Free an adapter that no later step has, and no tile that anything waits for."""

    def close(self) -> None:
        """Free the KV cache, and all else that the runner keeps on the device."""
