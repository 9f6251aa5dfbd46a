"""Rules out the tokens that a request, or the model's generation config, bans at each position.

A worker builds the tables, and the scheduler thread then follows each reply.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams
from engine._grammars.token_mask import Mask, ban_tokens
from engine._models.generation import TokenRules
from engine._models.tokenizer import Tokenizer
from engine._sampling.ngrams import Ngrams, PromptNgrams


class _BadWords:
    """Indexes banned runs of tokens. A run's last token is banned right after the rest of it."""

    def __init__(self, words: Iterable[Sequence[int]], vocab_size: int) -> None:
        self._banned_by_prefix: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last_token in words:
            if last_token < vocab_size:
                self._banned_by_prefix[tuple(prefix)].append(last_token)
        self.always_banned = self._banned_by_prefix.pop((), [])
        self._prefix_lengths = sorted({len(prefix) for prefix in self._banned_by_prefix})
        self.max_prefix_length = max(self._prefix_lengths, default=0)

    def banned_after(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a run of several tokens, after these."""
        banned: list[int] = []
        for length in self._prefix_lengths:
            banned += self._banned_by_prefix.get(tuple(tokens[-length:]), ())
        return banned


class BanTables:
    """Holds the bans that follow from a request's parameters alone, which its replies share.

    A word of `bad_words` is banned with a space before it and without, within the reply. A run of
    the model's `bad_words_ids` may start in the prompt, as in `transformers`.
    """

    def __init__(
        self, params: SamplingParams, rules: TokenRules, tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self.request_words = _BadWords(_tokenize_words(params.bad_words, tokenizer), vocab_size)
        # A single token of the model's is suppressed by a bias, which needs no mask.
        model_runs = [run for run in rules.bad_words_ids if len(run) > 1]
        self.model_words = _BadWords(model_runs, vocab_size)
        self.banned_at_start = [
            token for token in rules.begin_suppress_tokens if token < vocab_size
        ]
        self.ngram_ban = params.ngram_ban
        self.is_empty = not (
            params.bad_words
            or params.ngram_ban
            or params.allowed_token_ids
            or model_runs
            or self.banned_at_start
        )

        if params.allowed_token_ids:
            is_allowed = np.zeros(vocab_size, bool)
            is_allowed[list(params.allowed_token_ids)] = True
        else:
            is_allowed = np.ones(vocab_size, bool)
        is_allowed[self.request_words.always_banned] = False
        self.static_mask = np.packbits(is_allowed, bitorder="little")

        self.param: str | None = None  # An error names this parameter if no token is left.
        if params.bad_words:
            self.param = "bad_words"
        elif params.allowed_token_ids:
            self.param = "allowed_token_ids"
        _check_allows_a_token(self.static_mask, self.param)


class Bans:
    """Follows one reply, and says which tokens may come next."""

    def __init__(
        self, tables: BanTables, prompt: Sequence[int], ngrams: PromptNgrams | None
    ) -> None:
        self._tables = tables
        self._reply_tokens: list[int] = []
        # The context is the end of the prompt, followed by the reply.
        context_start = max(0, len(prompt) - tables.model_words.max_prefix_length)
        self._context_tokens = list(prompt[context_start:])
        self._ngrams_by_param: dict[str, Ngrams] = {}
        if ngrams:
            self._ngrams_by_param["no_repeat_ngram_size"] = Ngrams(ngrams)
        ban = tables.ngram_ban
        if ban:
            empty_prompt = PromptNgrams([], ban.ngram_size, ban.window_size)
            self._ngrams_by_param["ngram_ban"] = Ngrams(empty_prompt, ban.whitelist_token_ids)

    def accept(self, token: int) -> None:
        """Record the token as the reply's next."""
        self._reply_tokens.append(token)
        self._context_tokens.append(token)
        for ngrams in self._ngrams_by_param.values():
            ngrams.accept(token)

    def apply(self, mask: Mask) -> Mask:
        """Return a copy of the mask without the tokens that may not come next."""
        tables = self._tables
        mask = mask & tables.static_mask
        ban_tokens(mask, tables.request_words.banned_after(self._reply_tokens))
        ban_tokens(mask, tables.model_words.banned_after(self._context_tokens))
        if not self._reply_tokens:
            ban_tokens(mask, tables.banned_at_start)
        _check_allows_a_token(mask, tables.param)
        for param, ngrams in self._ngrams_by_param.items():
            ban_tokens(mask, ngrams.banned())
            _check_allows_a_token(mask, param)
        return mask


def _tokenize_words(bad_words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Return the tokens of each word at the start of a text, after a space and within a text."""
    spellings = []
    for bad_word in bad_words:
        word = bad_word.lstrip() or bad_word
        spellings.append(tokenizer.encode(word))
        spellings.append(tokenizer.encode(f" {word}"))
        spellings.append(tokenizer.encode_inside(word))
    return [tokens for tokens in spellings if tokens]


def _check_allows_a_token(mask: Mask, param: str | None) -> None:
    if not mask.any():
        raise InvalidRequestError("no token is left that the reply may have", param)
