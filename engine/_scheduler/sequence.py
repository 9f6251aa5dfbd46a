"""One choice of a request, as the scheduler sees it.

A worker thread builds it. From its submission on, only the scheduler thread changes it.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from engine._api.encoded import Grid
from engine._api.results import Adjustments
from engine._grammars.grammar import Grammar
from engine._models.step import Embeddings, RopePositions, Tile
from engine._ops.paging import BLOCK_SIZE
from engine._outputs.reply import Reply
from engine._pooling.pooler import Pooler
from engine._scheduler.routed_prompt import RoutedPrompt
from engine._scheduler.stage_log import StageLog
from media import content_hash

if TYPE_CHECKING:
    from engine._models.adapter_identity import Adapter

_empty_table = partial(array, "i")


@dataclass(eq=False, slots=True)
class Span:
    """The placeholder tokens of one tile of media. It holds the tile until that is encoded."""

    mm_hash: str
    positions: list[int]  # They ascend, and there is one for each row of the embeddings.
    tile: Tile | None
    embeddings: Embeddings | None = None
    grid: Grid | None = None
    # Its tokens are adjacent and attend to one another, so one step must compute them all.
    bidirectional: bool = False
    ends_item: bool = False  # It is the last tile of an image, a video or an audio clip.

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def end(self) -> int:
        return self.positions[-1] + 1

    def set_embeddings(self, embeddings: Embeddings) -> None:
        self.embeddings = embeddings
        self.tile = None


@dataclass(eq=False, slots=True)
class SequenceBlocks:
    """A running sequence's blocks of the KV cache. Each table belongs to one `CacheManager`."""

    block_table: array[int] = field(default_factory=_empty_table)
    window_table: array[int] = field(default_factory=_empty_table)
    # So many tokens have left `window_table`, or with a reference window `block_table`.
    window_start: int = 0
    state: array[int] = field(default_factory=_empty_table)  # The next step writes these blocks.
    saved_state: array[int] | None = None  # The next step reads these, if not `state` itself.
    reply_state_hash: str = ""  # of the last state that was saved within the reply
    step_limit: int = 0  # the position at which the next step must end, at the latest


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and the tokens that have been generated after it.

    It wants one of three things: a `reply`, only its `pooler`'s result, or, if it has no tokens at
    all, the embeddings of its spans.
    """

    token_ids: list[int]  # the prompt, and each generated token that the host has read
    spans: list[Span]  # in the order of their positions
    root_hash: str | None  # It covers the model and the cache salt. None turns prefix caching off.
    rope: RopePositions = field(default_factory=RopePositions)
    # At these block edges another prompt is likely to differ, so it is made resumable there.
    fork_points: frozenset[int] = frozenset()
    # Past this length all of its KV is stale and is computed again, as with LongRoPE.
    recompute_past_length: int = sys.maxsize
    adapter: Adapter | None = None  # Holding this keeps the LoRA adapter's weights on the device.
    routed_prompt: RoutedPrompt | None = None  # With this, its blocks are published as KV events.

    reply: Reply | None = None
    pooler: Pooler | None = None
    grammar: Grammar | None = None  # its reply's
    adjustments: Adjustments = field(default_factory=Adjustments)

    priority: int = 0  # The lowest goes first.
    arrival: int = 0
    request: object = None  # This is the same for all choices and prompts of one request.
    over_share: bool | None = None  # See `FairShare`. It is None until the sequence is queued.

    num_computed_tokens: int = 0  # Their KV is in the cache, or a launched step will put it there.
    num_pending_tokens: int = 0  # This is 1 while its next token is in a `StepInFlight`.
    num_cached_tokens: int = 0  # The prefix cache spared it these when it first ran.
    block_hashes: list[str] = field(default_factory=list)  # of its full blocks of tokens
    blocks: SequenceBlocks = field(default_factory=SequenceBlocks)
    last_step: int = 0  # the number of the last step that it was scheduled in
    started_at: float | None = None
    stages: StageLog = field(default_factory=StageLog.starting)
    num_preemptions: int = 0
    finished: bool = False  # It has left the scheduler for good.
    media_end: int = field(init=False)  # Only text follows this position.
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.media_end = self.spans[-1].end if self.spans else 0
        self.num_prompt_tokens = len(self.token_ids)

    def as_choice(self, reply: Reply) -> Sequence:
        """Return a copy with this reply. All choices share the spans, so media is held once."""
        return replace(
            self,
            token_ids=list(self.token_ids),
            block_hashes=list(self.block_hashes),
            blocks=SequenceBlocks(),
            stages=self.stages.copy(),
            reply=reply,
            pooler=reply.pooler,
            grammar=reply.sampler.grammar,
        )

    @property
    def adapter_number(self) -> int:
        return self.adapter.number if self.adapter else 0

    @property
    def num_tokens(self) -> int:
        """The sequence's length, with a token that has been sampled but not read yet."""
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left to compute."""
        return len(self.token_ids) + self.num_pending_tokens - self.num_computed_tokens == 1

    @property
    def uses_prefix_cache(self) -> bool:
        return self.root_hash is not None

    @property
    def max_cached_tokens(self) -> int:
        """The most tokens that the prefix cache may spare it.

        The last token must be computed for its logits, and so must any that the pooler reads.
        """
        last = self.num_tokens - 1
        if self.pooler and self.pooler.start < self.pooler.end:
            return min(self.pooler.start, last)
        return last

    def spans_within(self, start: int, end: int) -> Iterator[tuple[Span, slice]]:
        """Yield each span that has tokens in this range, with the rows of their embeddings."""
        first = bisect_left(self.spans, start, key=lambda span: span.positions[-1])
        for index in range(first, len(self.spans)):
            span = self.spans[index]
            if span.start >= end:
                return
            rows = slice(bisect_left(span.positions, start), bisect_left(span.positions, end))
            if rows.start < rows.stop:
                yield span, rows

    def bidirectional_span_across(self, position: int) -> Span | None:
        """Return the bidirectional span that a step would cut in two if it ended here."""
        if position >= self.media_end:
            return None
        for span, _ in self.spans_within(position, position + 1):
            if span.bidirectional and span.start < position:
                return span
        return None

    def invalidate_kv(self) -> None:
        """Give its blocks new hashes, as they will differ from a shorter sequence's."""
        assert self.num_computed_tokens == 0
        self.recompute_past_length = sys.maxsize
        if self.root_hash is not None:
            self.root_hash += " recomputed"
        self.block_hashes = []
        self.hash_full_blocks()

    def hash_full_blocks(self) -> None:
        """Hash each newly full block from the hash before it, its tokens and its media."""
        if self.root_hash is None:
            return
        for index in range(len(self.block_hashes), len(self.token_ids) // BLOCK_SIZE):
            start = index * BLOCK_SIZE
            parent_hash = self.block_hashes[-1] if index else self.root_hash
            tokens = array("i", self.token_ids[start : start + BLOCK_SIZE]).tobytes()
            self.block_hashes.append(content_hash((parent_hash, tokens, self._media_in(start))))

    def _media_in(self, block_start: int) -> list[object]:
        """Describe a block's media, which its placeholder tokens do not tell apart."""
        media: list[object] = []
        for span, rows in self.spans_within(block_start, block_start + BLOCK_SIZE):
            grid = msgspec.structs.astuple(span.grid) if span.grid else None
            offsets = bytes(position - block_start for position in span.positions[rows])
            media.append((span.mm_hash, grid, rows.start, offsets))
        return media
