import numpy as np
import pytest

from engine import NgramBanParams
from engine._sampling.recent_ngrams import RecentNgrams


@pytest.mark.parametrize(("size", "window"), [(1, 2), (2, 2), (3, 5), (4, 30), (5, 3), (3, 10**9)])
def test_a_token_is_banned_if_the_window_has_the_ngram_that_it_would_end(size, window):
    tokens = np.random.default_rng(size).integers(3, size=200).tolist()
    ngrams = RecentNgrams(NgramBanParams(size, window, whitelist_token_ids=[2]))
    num_bans = 0
    for length, token in enumerate(tokens):
        recent = tokens[:length][-window:]
        seen = [recent[start : start + size] for start in range(len(recent) - size + 1)]
        prefix = tokens[max(0, length - size + 1) : length]
        expected = {follower for follower in (0, 1) if [*prefix, follower] in seen}
        assert set(ngrams.banned()) == expected
        num_bans += len(expected)
        ngrams.accept(token)
    assert bool(num_bans) == (size <= window)
