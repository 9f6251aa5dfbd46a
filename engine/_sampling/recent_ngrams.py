"""Finds the tokens that would repeat an n-gram of a reply's last tokens, for `ngram_ban`.

For example, with n = 3 and the reply `a b c a b`, a window of 5 tokens bans `c`. A window of 4
bans nothing, as `a b c` starts before it. The prompt does not count. The scheduler thread runs it.
"""

from collections import deque

from engine._api.params import NgramBanParams


class RecentNgrams:
    """Tracks the n-grams that lie wholly within the window. A prefix is known by its hash."""

    def __init__(self, params: NgramBanParams) -> None:
        self._whitelist = frozenset(params.whitelist_token_ids)
        self._max_ngrams = max(0, params.window_size - params.ngram_size + 1)
        self._prefix: deque[int] = deque(maxlen=params.ngram_size - 1)
        self._prefix_hash = hash(())
        # Both of these have the oldest n-gram first.
        self._ngram_prefixes: deque[int] = deque()
        self._followers: dict[int, list[int]] = {}

    def banned(self) -> list[int]:
        """Return the tokens that would complete one of the window's n-grams again."""
        followers = self._followers.get(self._prefix_hash, ())
        return [token for token in followers if token not in self._whitelist]

    def accept(self, token: int) -> None:
        """Record the token as the reply's next."""
        if len(self._prefix) == self._prefix.maxlen:
            self._ngram_prefixes.append(self._prefix_hash)
            self._followers.setdefault(self._prefix_hash, []).append(token)
        if len(self._ngram_prefixes) > self._max_ngrams:
            self._forget_oldest()
        self._prefix.append(token)
        self._prefix_hash = hash(tuple(self._prefix))

    def _forget_oldest(self) -> None:
        prefix_hash = self._ngram_prefixes.popleft()
        followers = self._followers[prefix_hash]
        del followers[0]
        if not followers:
            del self._followers[prefix_hash]
