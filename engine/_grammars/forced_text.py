"""Finds the tokens that a grammar forces, such as those of a schema's keys. Runs in a mask worker.

llguidance can do this itself, but it expands all of the forced text at once, which a short grammar
can make gigabytes long, and tokenises it again for each token. So its forcing is turned off, and
this module looks ahead by a bounded number of bytes.

For example, after `{` a schema may force the text `"total": `. The tokenizer spells that as `"`,
`total`, `":` and a space. The first three are forced. The space is not, because the model may
prefer a token such as ` 5`, which starts inside the forced text and ends after it.
"""

import time
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # one bit for each token, the lowest first

_LOOKAHEAD = 256  # bytes or special tokens


class Continuation(NamedTuple):
    """What a grammar allows from its current state on."""

    forced: list[int]  # These tokens must come next.
    mask: Mask | None  # This mask follows them. It is None if the forced text may go on.
    likely: list[int]  # These spell the rest of the forced text, which the model may respell.


def compute_mask(matcher: LLMatcher) -> Mask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)


class ForcedText:
    """Holds tables of one vocabulary. Any number of threads may use it at once."""

    def __init__(
        self, trie: LLTokenizer, spellings: Sequence[bytes], special: Set[int], eos: Set[int]
    ) -> None:
        self._trie = trie
        self._spellings = spellings
        self._special = special
        self._eos = eos
        self._lengths = np.array([len(spelling) for spelling in spellings])
        self._lengths[list(special)] = 0
        self._longer_than: dict[int, Mask] = {}
        self._roots = np.array(_roots(spellings, special))
        self._root_bytes = self._roots // 8
        self._root_bits = (1 << self._roots % 8).astype(np.uint8)

    def look_ahead(self, matcher: LLMatcher, previous: int | None, deadline: float) -> Continuation:
        """Return what may follow the token `previous`. The matcher ends in the state it had.

        It forces nothing once this thread's processor time has passed `deadline`.
        """
        first_mask = compute_mask(matcher)
        forced: list[int] = []
        text = b""  # since the last special token
        masks = {0: first_mask}  # by their offsets in that text
        consumed = 0
        while consumed < _LOOKAHEAD and not matcher.is_stopped():
            if time.thread_time() > deadline:
                matcher.rollback(consumed)
                return Continuation([], first_mask, [])
            root = self._only_root(masks[len(text)])
            if root is None or root in self._eos:
                break
            matcher.consume_token(root)
            consumed += 1
            if root in self._special:
                forced += [*self._tokenize(text, previous), root]
                previous = None
                text = b""
            else:
                text += self._spellings[root]
            if not text:
                masks.clear()
            masks[len(text)] = compute_mask(matcher)
        if not consumed:
            return Continuation([], first_mask, [])
        matcher.rollback(consumed)

        likely = self._tokenize(text, previous)
        certain_bytes = self._certain_bytes(masks, len(text))
        offset = 0
        while likely and offset + self._lengths[likely[0]] <= certain_bytes:
            offset += self._lengths[likely[0]]
            forced.append(likely.pop(0))
        if not forced or matcher.validate_tokens(forced) < len(forced):
            return Continuation([], first_mask, likely)
        return Continuation(forced, None if consumed == _LOOKAHEAD else masks.get(offset), likely)

    def _only_root(self, mask: Mask) -> int | None:
        """Return the token with which all allowed tokens start, if there is one."""
        [allowed] = (mask[self._root_bytes] & self._root_bits).nonzero()
        return int(self._roots[allowed[0]]) if len(allowed) == 1 else None

    def _tokenize(self, text: bytes, previous: int | None) -> list[int]:
        """Return the tokens of `text`, or none if the tokenizer would change the text."""
        if not text:
            return []
        tokens = []
        if previous is not None and previous not in self._special:
            tokens = self._trie.tokenize_bytes(self._spellings[previous] + text)
        tokens = tokens[1:] if tokens[:1] == [previous] else self._trie.tokenize_bytes(text)
        if b"".join(self._spellings[token] for token in tokens) != text:
            return []
        return tokens

    def _certain_bytes(self, masks: dict[int, Mask], length: int) -> int:
        """Return the first offset at which an allowed token would run past the forced text."""
        for offset, mask in masks.items():
            if offset < length and (mask & self._tokens_longer_than(length - offset, mask)).any():
                return offset
        return length

    def _tokens_longer_than(self, length: int, like: Mask) -> Mask:
        if length not in self._longer_than:
            bits = np.packbits(self._lengths > length, bitorder="little")
            self._longer_than[length] = np.pad(bits, (0, len(like) - len(bits)))
        return self._longer_than[length]


def _roots(spellings: Sequence[bytes], special: Set[int]) -> list[int]:
    """Return a few tokens, such that every token starts with the bytes of one of them.

    These are the special tokens, one token for each byte, and any token whose first byte has none.
    """
    ordinary = {
        spelling: token
        for token, spelling in enumerate(spellings)
        if spelling and token not in special
    }
    roots = [
        token
        for spelling, token in ordinary.items()
        if len(spelling) == 1 or spelling[:1] not in ordinary
    ]
    return [*roots, *special]
