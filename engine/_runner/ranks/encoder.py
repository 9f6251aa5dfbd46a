"""Deals tiles out to the towers of all ranks, and gathers their embeddings on rank 0.

The scheduler thread calls the `Encoder` methods. For each follower, one background thread sends its
tiles and another receives its results.
"""

from contextlib import suppress
from queue import Empty, SimpleQueue

from engine._api.errors import InvalidRequestError
from engine._models.step import Embeddings, Tile
from engine._runner.protocol import Encoder, TileResults
from engine._runner.ranks.channel import Channel, Outbox
from engine._runner.ranks.messages import Cancel, Encode, EncodeResult

_WAIT_SECONDS = 0.001


class SharedEncoder:
    """The `Encoder` of rank 0, which shares each batch between its own towers and the followers'.

    With `may_wait`, a poll that has no local work waits briefly for a follower's results.
    """

    def __init__(
        self, local_encoder: Encoder, channel: Channel, num_ranks: int, may_wait: bool
    ) -> None:
        self.token_budget = local_encoder.token_budget * num_ranks
        self.cache_bytes = local_encoder.cache_bytes
        self.num_towers = num_ranks
        self._local_encoder = local_encoder
        self._channel = channel
        self._wait_seconds = _WAIT_SECONDS if may_wait else 0
        self._remote_tiles: dict[str, int] = {}  # This maps a tile's hash to its follower's rank.
        self._outboxes = {rank: Outbox(channel, rank) for rank in range(1, num_ranks)}
        self._received: SimpleQueue[TileResults] = SimpleQueue()

    def submit(self, tiles: list[Tile]) -> None:
        """Give each tile, from the largest down, to the rank that has the fewest tokens so far."""
        tiles_by_rank: list[list[Tile]] = [[] for _ in range(self.num_towers)]
        tokens_by_rank = [0] * self.num_towers
        for tile in sorted(tiles, key=lambda tile: tile.tokens, reverse=True):
            rank = tokens_by_rank.index(min(tokens_by_rank))
            tiles_by_rank[rank].append(tile)
            tokens_by_rank[rank] += tile.tokens

        self._local_encoder.submit(tiles_by_rank[0])
        for rank, outbox in self._outboxes.items():
            if not tiles_by_rank[rank]:
                continue
            for tile in tiles_by_rank[rank]:
                self._remote_tiles[tile.mm_hash] = rank
            message, tensors = Encode.from_tiles(tiles_by_rank[rank])
            outbox.put(message, tensors)

    def pending(self) -> list[str]:
        """Return the hashes of the unfinished tiles of all ranks."""
        return [*self._local_encoder.pending(), *self._remote_tiles]

    def cancel(self, mm_hash: str) -> None:
        """Cancel a tile on the rank that has it."""
        rank = self._remote_tiles.pop(mm_hash, None)
        if rank is None:
            self._local_encoder.cancel(mm_hash)
        else:
            self._outboxes[rank].put(Cancel(mm_hash))

    def poll(self) -> TileResults | None:
        """Return a follower's results if some have arrived, or else advance the local towers."""
        has_local_work = bool(self._local_encoder.pending())
        with suppress(Empty):
            received = self._received.get(timeout=0 if has_local_work else self._wait_seconds)
            return self._finish_remote_tiles(received)
        if has_local_work:
            return self._local_encoder.poll()
        return None

    def _finish_remote_tiles(self, received: TileResults) -> TileResults:
        """Mark these tiles as finished, and leave out those that were cancelled meanwhile."""
        results = {}
        for mm_hash, result in received.items():
            if mm_hash in self._remote_tiles:
                del self._remote_tiles[mm_hash]
                results[mm_hash] = result
        return results

    def close(self) -> None:
        """Let the sending threads end."""
        for outbox in self._outboxes.values():
            outbox.close()

    def run_sender(self, rank: int) -> None:
        """Send a follower its tiles and cancellations until `close`. This needs its own thread."""
        with suppress(RuntimeError):  # The rank has gone, which the heartbeat reports.
            self._outboxes[rank].run()

    def run_receiver(self, rank: int) -> None:
        """Receive a follower's results until it has gone. This needs its own thread."""
        with suppress(RuntimeError):  # The rank has gone, which the heartbeat reports.
            while True:
                self._received.put(self._receive_results(rank))

    def _receive_results(self, rank: int) -> TileResults:
        report, embeddings = self._channel.receive(rank, EncodeResult)
        results: dict[str, Embeddings | Exception] = dict(embeddings)
        for mm_hash, (is_invalid_request, message) in report.errors.items():
            error_type = InvalidRequestError if is_invalid_request else RuntimeError
            results[mm_hash] = error_type(message)
        return results
