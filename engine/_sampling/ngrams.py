"""Finds the tokens that would repeat an n-gram, for `no_repeat_ngram_size` and `ngram_ban`.

An n-gram is a prefix of n - 1 tokens and a follower. A prefix is known by a rolling hash of 64
bits, the sum of `(token + 1) * _BASE**position`, so a token costs the same for any n and any
length of context. For example, with n = 3 and the tokens `a b c a b`, the current prefix `a b` has
been followed by `c`, so `c` is banned. With a window of 4 tokens it is not, as `a b c` starts
too early.

A worker indexes the prompt, and the scheduler thread then follows each reply.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_MODULUS = 1 << 64
_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse.
_INVERSE = pow(_BASE, -1, _MODULUS)


class PromptNgrams:
    """Holds a prompt's distinct n-grams, sorted by prefix hash. Its choices share one.

    With a `window`, it holds none. Each reply then takes the prompt's last tokens as if they were
    its own, because it must forget their n-grams one by one.
    """

    def __init__(self, prompt: Sequence[int], size: int, window: int = 0) -> None:
        self.prefix_size = size - 1
        self.window = window
        if window:
            prompt = prompt[-window:]
            num_ngrams = 0
        else:
            num_ngrams = max(0, len(prompt) - self.prefix_size)
        self.tail = prompt[num_ngrams:]  # It ends with the prefix of the reply's first token.
        tokens = np.array(prompt, np.uint64)

        # The hash of a window is a difference of two running sums, shifted back to position 0.
        running_sums = np.zeros(len(prompt) + 1, np.uint64)
        np.cumsum((tokens + 1) * _powers(_BASE, len(prompt)), out=running_sums[1:])
        sums_at_start = running_sums[:num_ngrams]
        sums_at_end = running_sums[self.prefix_size :][:num_ngrams]
        hashes = (sums_at_end - sums_at_start) * _powers(_INVERSE, num_ngrams)
        followers = tokens[self.prefix_size :][:num_ngrams].astype(np.int32)

        order = np.lexsort((followers, hashes))
        hashes = hashes[order]
        followers = followers[order]
        is_new = np.ones(num_ngrams, bool)
        is_new[1:] = (hashes[1:] != hashes[:-1]) | (followers[1:] != followers[:-1])
        self._hashes = hashes[is_new]
        self._followers = followers[is_new]

    def followers(self, prefix_hash: int) -> list[int]:
        """Return the tokens that follow this prefix somewhere in the prompt."""
        start = self._hashes.searchsorted(np.uint64(prefix_hash), "left")
        end = self._hashes.searchsorted(np.uint64(prefix_hash), "right")
        return list(self._followers[start:end].tolist())


class Ngrams:
    """Tracks the n-grams of one reply, on top of those of its prompt.

    The tokens in `whitelist` are never banned.
    """

    def __init__(self, prompt: PromptNgrams, whitelist: Iterable[int] = ()) -> None:
        self._prompt = prompt
        self._whitelist = frozenset(whitelist)
        self._followers: dict[int, list[int]] = {}
        self._hashes_in_window: deque[int] = deque()  # It has one for each n-gram, oldest first.
        self._prefix: deque[int] = deque()
        self._hash = 0
        self._next_power = 1  # The next token is multiplied by this power of the base.
        for token in prompt.tail:
            self.accept(token)

    def banned(self) -> list[int]:
        """Return the tokens that would complete an n-gram for the second time."""
        if len(self._prefix) < self._prompt.prefix_size:
            return []
        followers = self._prompt.followers(self._hash) + self._followers.get(self._hash, [])
        return [token for token in followers if token not in self._whitelist]

    def accept(self, token: int) -> None:
        """Record the token as the reply's next."""
        if len(self._prefix) == self._prompt.prefix_size:
            self._followers.setdefault(self._hash, []).append(token)
            if self._prompt.window:
                self._slide_window()
        self._roll(token)

    def _slide_window(self) -> None:
        """Count the newest n-gram into the window, and forget the one that starts before it."""
        self._hashes_in_window.append(self._hash)
        if len(self._hashes_in_window) + self._prompt.prefix_size <= self._prompt.window:
            return
        oldest_hash = self._hashes_in_window.popleft()
        del self._followers[oldest_hash][0]
        if not self._followers[oldest_hash]:
            del self._followers[oldest_hash]

    def _roll(self, token: int) -> None:
        """Append a token to the prefix, and drop the oldest if the prefix was full."""
        self._prefix.append(token)
        self._hash = (self._hash + (token + 1) * self._next_power) % _MODULUS
        if len(self._prefix) <= self._prompt.prefix_size:
            self._next_power = self._next_power * _BASE % _MODULUS
            return
        oldest = self._prefix.popleft()
        self._hash = (self._hash - (oldest + 1)) * _INVERSE % _MODULUS


def _powers(base: int, count: int) -> NDArray[np.uint64]:
    """Return the first `count` powers of `base`, starting with 1, modulo 2**64."""
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return factors.cumprod()
