"""Keeps one request's many choices from crowding out others. It runs on the scheduler thread."""

from collections import Counter
from collections.abc import Iterable

from engine._scheduler.sequence import Sequence


class FairShare:
    """Gives each request a share of half of the sequences that may run.

    A request's further choices are `over_share`. They come after other requests of their priority,
    and are preempted for them. As the request's earlier choices end, they take their places.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._share = max(1, max_num_seqs // 2)
        self._num_within_share = Counter[object]()  # by request

    def add(self, sequence: Sequence) -> None:
        """Decide whether a new sequence is within its request's share."""
        assert sequence.over_share is None
        sequence.over_share = self._num_within_share[sequence.request] >= self._share
        if sequence.request is not None and not sequence.over_share:
            self._num_within_share[sequence.request] += 1

    def remove(self, sequence: Sequence, queued: Iterable[Sequence]) -> Sequence | None:
        """Pass a leaving sequence's place to the first of `queued` that waits for it.

        Return that one, as it has moved up in the order.
        """
        request = sequence.request
        if request is None or sequence.over_share is not False:
            return None
        if self._num_within_share[request] == self._share:
            for other in queued:
                if other.over_share and other.request is request:
                    other.over_share = False
                    return other
        self._num_within_share[request] -= 1
        if self._num_within_share[request] == 0:
            del self._num_within_share[request]
        return None
