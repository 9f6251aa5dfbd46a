"""Deals tiles out to the ranks' towers."""

from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

from engine._api.errors import InvalidRequestError
from engine._models.step import Embeddings, Tile
from engine._runner.protocol import Encoder
from engine._runner.ranks.channel import Channel, Outbox
from engine._runner.ranks.messages import Cancel, Encode, EncodeResult

Results = dict[str, Embeddings | Exception]
_WAIT_SECONDS = 0.001


class SharedEncoder:
    """An `Encoder`. Each other rank needs a thread that runs `listen`, and one that runs `talk`."""

    def __init__(self, own: Encoder, channel: Channel, ranks: int, waits: bool) -> None:
        self._own, self._channel, self._wait = own, channel, _WAIT_SECONDS * waits
        self.budget, self.cache_bytes, self.towers = own.budget * ranks, own.cache_bytes, ranks
        self._away: dict[str, int] = {}  # the rank of each tile that is elsewhere
        self._outboxes = {rank: Outbox(channel, rank) for rank in range(1, ranks)}
        self._arrived: SimpleQueue[Results] = SimpleQueue()

    def submit(self, tiles: list[Tile]) -> None:
        shares: list[list[Tile]] = [[] for _ in range(self.towers)]
        for tile in sorted(tiles, key=lambda tile: -tile.tokens):
            min(shares, key=lambda share: sum(each.tokens for each in share)).append(tile)
        self._own.submit(shares[0])
        for rank, share in enumerate(shares):
            if rank and share:
                self._away |= {tile.mm_hash: rank for tile in share}
                self._outboxes[rank].put(*Encode.of(share))

    def pending(self) -> list[str]:
        return [*self._own.pending(), *self._away]

    def cancel(self, key: str) -> None:
        if rank := self._away.pop(key, 0):
            self._outboxes[rank].put(Cancel(key))
        else:
            self._own.cancel(key)

    def poll(self) -> Mapping[str, Embeddings | Exception] | None:
        with suppress(Empty):
            arrived = self._arrived.get(timeout=0 if self._own.pending() else self._wait)
            return {key: result for key, result in arrived.items() if self._away.pop(key, 0)}
        return self._own.poll() if self._own.pending() else None

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()

    def talk(self, rank: int) -> None:
        with suppress(RuntimeError):  # the rank has gone, which the heartbeat reports
            self._outboxes[rank].run()

    def listen(self, rank: int) -> None:
        with suppress(RuntimeError):  # likewise
            while True:
                self._arrived.put(self._receive(rank))

    def _receive(self, rank: int) -> Results:
        done, embeddings = self._channel.receive(rank, EncodeResult)
        results: Results = dict(embeddings)
        for key, (refused, message) in done.errors.items():
            results[key] = InvalidRequestError(message) if refused else RuntimeError(message)
        return results
