"""A model without torch, whose every cached value can be checked.

Its "KV" for a token is a digest of that token, its positions and all that came before. The next
token follows from the digest, so one stale or misplaced value changes the reply.
"""

import random

import numpy as np

from engine._api.encoded import Grid
from engine._api.results import Output, Usage
from engine._drafting.drafter import DraftToken, Source
from engine._models.step import Tile
from engine._ops.paging import BLOCK_SIZE
from engine._pooling.pooler import HiddenStateQuery, Pooler
from engine._sampling.sampler import Sample
from engine._scheduler.sequence import Span

GRID = Grid(4, 5)
IMAGE_TOKENS = GRID.height * GRID.width
WRONG_TOKEN = 7


class ModelError(BaseException):
    """The core turns an `Exception` into one request's failure, which would hide a bug."""


def check(condition, what):
    if not condition:
        raise ModelError(what)


def extend(digest, value, rope):
    return hash((digest, value, *rope))


def mark_if_windowed(digest, position, prompt_length, reference_window):
    """Past a reference window, a token's KV depends on where its prompt ends."""
    if reference_window and position >= prompt_length + reference_window:
        return hash((digest, prompt_length))
    return digest


def token_after(digest):
    return digest % 3 + 1


def embeddings_of(name):
    return 1000 * ord(name) + np.arange(IMAGE_TOKENS)


class Text:
    """A sequence as the model defines it, with no cache.

    A piece is a list of tokens, or the name of an image. An image with a capital is bidirectional.
    """

    def __init__(self, pieces, longrope_threshold, reference_window=0):
        self.reference_window = reference_window
        self.threshold = longrope_threshold
        self.token_ids = []
        self.spans = []
        self.inputs = []  # Each token has a value and three positions.
        self.position = 0
        for piece in pieces:
            if isinstance(piece, str):
                self._add_image(piece)
            else:
                for token in piece:
                    self.append(token)
        self.prompt_length = len(self.token_ids)

    def _add_image(self, name):
        start = len(self.token_ids)
        places = list(range(start, start + IMAGE_TOKENS))
        tile = Tile({}, IMAGE_TOKENS, GRID, name)
        self.spans.append(Span(name, places, tile, None, GRID, name.isupper(), ends_item=True))
        for index, value in enumerate(embeddings_of(name).tolist()):
            row, column = divmod(index, GRID.width)
            self.inputs.append(
                (value, (self.position, self.position + row, self.position + column))
            )
        self.token_ids += [0] * IMAGE_TOKENS
        self.position += max(GRID.height, GRID.width)

    def append(self, token):
        self.token_ids.append(token)
        self.inputs.append((token, (self.position,) * 3))
        self.position += 1

    def digests(self, more=()):
        inputs = self.inputs + [(token, (self.position + n,) * 3) for n, token in enumerate(more)]
        digests = [int(0 < self.threshold < len(inputs))]
        for position, (value, rope) in enumerate(inputs):
            digest = extend(digests[-1], value, rope)
            digests.append(
                mark_if_windowed(digest, position, self.prompt_length, self.reference_window)
            )
        return digests[1:]

    def next_token(self, more=()):
        return token_after(self.digests(more)[-1])


class ToyEncoder:
    """It finishes tiles late and out of order, and fails on a few."""

    token_budget = 2 * IMAGE_TOKENS
    num_towers = 1

    def __init__(self, rng, failure_rate):
        self.cache_bytes = rng.choice([0, 200, 10**6])
        self._rng = rng
        self._failure_rate = failure_rate
        self._names = []

    def submit(self, tiles):
        self._names += [tile.mm_hash for tile in tiles]

    def pending(self):
        return list(self._names)

    def cancel(self, name):
        self._names.remove(name)

    def poll(self):
        if self._rng.random() < 0.4:
            return {}
        name = self._names.pop(self._rng.randrange(len(self._names)))
        if self._rng.random() < self._failure_rate:
            return {name: MemoryError()}
        return {name: embeddings_of(name)}


class ToyRunner:
    """It sees only steps, and checks each value that a step would read from the cache."""

    fixed_rows = 64

    def __init__(self, layout, blocks, rng, *, asynchronous, has_draft_head, failure_rate):
        self.layout = layout
        self.num_blocks = blocks
        self.asynchronous = asynchronous
        self.has_draft_head = has_draft_head
        self.encoder = ToyEncoder(rng, failure_rate)
        self._rng = rng
        self._failure_rate = failure_rate
        self._slots = {}
        self._digests = []  # of the last step's rows
        self._outputs = []
        self._sampled = []

    def execute(self, step):
        if self._rng.random() < self._failure_rate:
            if not step.drafting:
                for block in step.state_tables[:, : self.layout.state_blocks].flat:
                    self._slots[block, 0] = "lost"
            raise MemoryError
        values = [self._sampled[-1 - id_] if id_ < 0 else id_ for id_ in step.token_ids.tolist()]
        embeddings = [value for piece in step.embeddings for value in piece.tolist()]
        for row, media_row in enumerate(step.media_rows.tolist()):
            if media_row >= 0:
                values[row] = embeddings[media_row]
        rope = step.rope_positions.T.tolist()
        if step.drafting:  # The head is perfect, if it is given the token that followed.
            digests = [
                extend(digest, value, [positions[0] + 1] * 3)
                for digest, value, positions in zip(self._digests, values, rope, strict=True)
            ]
        else:
            self._digests = digests = []
            for index in range(len(step.block_tables)):
                rows = np.flatnonzero(step.sequences == index).tolist()
                digests += self._forward(step, index, rows, values, rope)
        self._outputs = [token_after(digests[row]) for row in step.output_rows.tolist()]

    def _forward(self, step, index, rows, values, rope):
        layout = self.layout
        start = int(step.positions[rows[0]])
        check(step.last_visible[rows].max() == start + len(rows) - 1, "an image was cut")
        blocks = step.block_tables[index].tolist()
        written, read = np.split(step.state_tables[index], 2)

        prompt_length = int(step.prompt_lengths[rows[0]])
        gap = range(0)
        if layout.reference_window:
            gap = range(prompt_length, start - layout.reference_window + 1)

        def kv_slot(position):
            index_in_table = position // BLOCK_SIZE
            if layout.reference_window and position >= prompt_length:
                index_in_table -= step.window_starts[index] // BLOCK_SIZE
            return blocks[index_in_table], position % BLOCK_SIZE

        def window_slots(position):
            first = (position - step.window_starts[index]) // BLOCK_SIZE * layout.window_blocks
            check(first >= 0, "the window starts too late")
            own = step.window_tables[index, first : first + layout.window_blocks].tolist()
            return [(block, position % BLOCK_SIZE) for block in own]

        digest = int(step.uses_long_rope[rows[0]])
        for position in range(start):
            if position in gap:
                continue
            before, digest_here = self._slots[kv_slot(position)]
            check(before == digest or position - 1 in gap, "stale KV")
            digest = digest_here
            if layout.window and position > start - layout.window:
                for slot in window_slots(position):
                    check(self._slots[slot] == ("window", digest), "stale window")
        for block in read.tolist() if start else ():
            check(self._slots[block, 0] == ("state", digest), "stale state")

        digests = []
        for position, row in enumerate(rows, start):
            before = digest
            digest = extend(digest, values[row], rope[row])
            digest = mark_if_windowed(digest, position, prompt_length, layout.reference_window)
            self._slots[kv_slot(position)] = (before, digest)
            if layout.window:
                self._slots |= dict.fromkeys(window_slots(position), ("window", digest))
            digests.append(digest)
        for block in written.tolist():
            self._slots[block, 0] = ("state", digest)
        return digests

    def sample(self, samplers):
        check(len(samplers) == len(self._outputs), "a sampler for each output row")
        self._sampled = tokens = list(self._outputs)
        return lambda: [Sample(token) for token in tokens]

    def query(self, queries):
        results = [[[self._digests[row] for row in query.rows]] for query in queries]
        return lambda: results


class ToyPooler(Pooler):
    """It must get the digests of its positions, each once and in order."""

    def __init__(self, text, start):
        super().__init__(start, len(text.token_ids))
        self._expected = text.digests()[start:]

    def query(self, rows):
        return HiddenStateQuery(rows)

    def take(self, result):
        [digests] = result
        check(digests == self._expected[: len(digests)], "wrong hidden states")
        del self._expected[: len(digests)]
        return not self._expected


class ToyGrammar:
    """Its mask for a token is often not ready at the first try."""

    busy = False
    masked_at = mask_seconds = 0

    def __init__(self, seed, counts):
        self.budget = self
        self.has_mask = False
        self._rng = random.Random(seed)
        self._counts = counts

    def compute_mask(self):
        self.has_mask = self._rng.random() < 0.7
        if not self.has_mask:
            self._counts["late mask"] += 1


class ToyReply:
    """It must get the model's own tokens. It is its own sampler, and a drafter that often errs."""

    only_grammar = None
    head_rate = 0.9

    def __init__(self, text, max_tokens, rng, counts, grammar):
        self.is_argmax = self.can_sample_ahead = grammar is None
        self._grammar = grammar
        self.sampler = self.drafter = self
        self.num_prompt_tokens = len(text.token_ids)
        self.max_sequence_length = self.num_prompt_tokens + max_tokens
        self._text = text
        self._rng = rng
        self._counts = counts

    def propose(self, token_ids, max_tokens, grammar):
        tokens = []
        for _ in range(min(max_tokens, self._rng.randint(0, 6))):
            is_right = self._rng.random() < 0.85
            tokens.append(self._text.next_token(tokens) if is_right else WRONG_TOKEN)
        return [DraftToken(token, 0.95, Source.CONTEXT, 1) for token in tokens]

    def suggest(self, position, token):
        check(position == len(self._text.token_ids), "the head drafts the wrong position")
        if position != self._text.threshold + 1:
            check(token == self._text.next_token(), "the head got the wrong input")
        self._counts["head"] += 1

    def agrees(self, token, draft):
        return bool(draft) and draft[0].token == token

    def next(self, sample, cached_tokens):
        check(sample.token == self._text.next_token(), "wrong token")
        if self._grammar:
            check(self._grammar.has_mask, "a token was sampled without its mask")
            self._grammar.has_mask = False
        self._text.append(sample.token)
        is_full = len(self._text.token_ids) >= self.max_sequence_length
        return Output("", [sample.token], Usage(), "length" if is_full else None)
