"""Chooses the replica for a request, on the parent's event loop."""

from collections.abc import Sequence

from frontends._replicas.fingerprint import ContentHash
from frontends._replicas.replica import Replica

# For each so many tokens that its caches would save, a replica may have one more request than the
# least loaded one. A media item alone reaches the bound on that excess.
_TOKENS_PER_EXTRA_REQUEST = 64
_MAX_EXTRA_REQUESTS = 16


class Router:
    """Prefers the replica that has cached most of a request, within a bound on its load.

    For example, say that replica 0 has seen a photo and runs 10 requests, and replica 1 runs none.
    The next question about the photo goes to replica 0. At 17 requests it would go to replica 1.
    Both have then seen the photo, so further questions go to the less loaded of the two.
    """

    def __init__(self) -> None:
        self._num_choices = 0
        self._last_choice: dict[Replica, int] = {}

    def choose(self, replicas: Sequence[Replica], hashes: Sequence[ContentHash]) -> Replica:
        """Return one of the replicas. Equal ones take turns."""
        idlest, *others = sorted(replicas, key=self._busyness)
        least_load = len(idlest.requests)
        least_saving = idlest.recent.num_known_tokens(hashes)
        chosen = idlest
        best_saving = least_saving
        for replica in others:
            saving = replica.recent.num_known_tokens(hashes)
            worth = (saving - least_saving) // _TOKENS_PER_EXTRA_REQUEST
            num_extra_requests = len(replica.requests) - least_load
            if saving > best_saving and num_extra_requests <= min(worth, _MAX_EXTRA_REQUESTS):
                chosen = replica
                best_saving = saving
        self._num_choices += 1
        self._last_choice[chosen] = self._num_choices
        return chosen

    def _busyness(self, replica: Replica) -> tuple[int, int]:
        return len(replica.requests), self._last_choice.get(replica, 0)
