"""A histogram that takes many equal values in one call. It runs on the event loop.

The choices of a step share one gap between tokens, and Prometheus's own `Histogram` would take a
call and a lock for each.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class BucketCounts:
    """Counts values in the buckets that have these upper bounds, and in one more for the rest."""

    def __init__(self, name: str, about: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._about = about
        self._bounds = [*bounds, math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        """Record the value `count` times."""
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def metric(
        self, labels: Mapping[str, str], max_bound: float = math.inf
    ) -> HistogramMetricFamily:
        """Return the histogram for a scrape. Buckets above `max_bound` are merged into the last."""
        buckets = [
            (floatToGoString(bound), count)  # type: ignore[no-untyped-call]
            for bound, count in zip(self._bounds, accumulate(self._counts), strict=True)
            if bound <= max_bound or bound == math.inf
        ]
        histogram = HistogramMetricFamily(self._name, self._about, labels=list(labels))
        histogram.add_metric(list(labels.values()), buckets, self._sum)
        return histogram
