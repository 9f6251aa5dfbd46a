"""Adds and removes LoRA adapters between steps, on the scheduler thread or a follower's own."""

import torch

from engine._api.errors import summarise
from engine._models.adapters.store import AdapterStore, AdapterWeights
from engine._ops.ranks import Ranks


class AdapterUpdates:
    """Does the work of `Runner.add_adapter` and `Runner.remove_adapter`, on any device."""

    def __init__(self, store: AdapterStore | None, ranks: Ranks) -> None:
        self._store = store
        self._ranks = ranks

    def add(self, number: int, weights: AdapterWeights) -> None:
        """Add an adapter, which every rank must do now, or raise `MemoryError` on all of them."""
        assert self._store is not None
        failure = None
        try:
            self._store.add(number, weights)
        except (MemoryError, RuntimeError) as error:
            # On a CPU, torch has no class of its own for a failed allocation.
            is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not is_memory_error and "allocate memory" not in str(error):
                raise
            failure = summarise(error)
        if not self._ranks.all_min(int(failure is None)):
            self._store.remove(number)
            raise MemoryError(failure or "another rank is out of memory")

    def remove(self, number: int) -> None:
        """Free an adapter's weights, if they are on the device."""
        assert self._store is not None
        self._store.remove(number)
