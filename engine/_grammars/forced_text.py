"""Finds the tokens that a grammar forces, such as those of a schema's keys.

It runs in a mask worker. llguidance can do this itself, but it expands all of the forced text at
once, which a short grammar can make gigabytes long, and tokenises it again for each token. So its
forcing is turned off, and this module looks ahead by a bounded number of bytes.

For example, after `{` a schema may force the text `"total": `.

1. The matcher is advanced byte by byte, for as long as all allowed tokens start with the same
   byte. That gives the nine bytes of `"total": `, and the mask at each offset in them. After the
   space any digit may come, so the walk ends there and the matcher is rolled back.
2. The tokenizer spells that text as `"`, `total`, `":` and a space.
3. The mask at offset 8 may allow a token such as ` 5`, which starts inside the forced text and
   ends after it. The model may prefer that token, so only the first eight bytes are certain.
4. So `"`, `total` and `":` are forced, the mask at offset 8 follows them, and the space is likely.
"""

import time
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine._grammars.token_mask import Mask

_MAX_LOOKAHEAD = 256  # This counts bytes and special tokens.


class Continuation(NamedTuple):
    """Describes what a grammar allows from its current state on."""

    forced: list[int]  # These tokens must come next.
    mask: Mask | None  # This mask follows them. It is None if the forced text may go on.
    likely: list[int]  # These spell the rest of the forced text, which the model may respell.


def compute_mask(matcher: LLMatcher) -> Mask:
    """Return the mask of the tokens that the matcher allows next."""
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)


class ForcedText:
    """Looks ahead in grammars, with the tables of one vocabulary. Threads may share it.

    `spellings` has the bytes of each token.
    """

    def __init__(
        self, trie: LLTokenizer, spellings: Sequence[bytes], special: Set[int], eos: Set[int]
    ) -> None:
        self._trie = trie
        self._spellings = spellings
        self._special = special
        self._eos = eos
        self._token_lengths = np.array([len(spelling) for spelling in spellings])
        self._token_lengths[list(special)] = 0
        self._longer_token_masks: dict[int, Mask] = {}
        self._roots = np.array(_find_roots(spellings, special))
        # These say where each root's bit is in a mask.
        self._root_bytes = self._roots // 8
        self._root_bits = (1 << (self._roots % 8)).astype(np.uint8)

    def look_ahead(self, matcher: LLMatcher, previous: int | None, deadline: float) -> Continuation:
        """Return what may follow the token `previous`. The matcher ends in the state it had.

        It forces nothing once this thread's processor time has passed `deadline`.
        """
        first_mask = compute_mask(matcher)
        nothing_forced = Continuation(forced=[], mask=first_mask, likely=[])
        forced: list[int] = []
        text = b""  # This is the forced text since the last special token.
        masks_by_offset = {0: first_mask}
        num_consumed = 0
        while num_consumed < _MAX_LOOKAHEAD and not matcher.is_stopped():
            if time.thread_time() > deadline:
                matcher.rollback(num_consumed)
                return nothing_forced
            root = self._only_allowed_root(masks_by_offset[len(text)])
            if root is None or root in self._eos:
                break
            matcher.consume_token(root)
            num_consumed += 1
            if root in self._special:
                # No token runs across a special one, so all of the text before it is certain.
                forced += self._tokenize(text, previous)
                forced.append(root)
                previous = None
                text = b""
                masks_by_offset.clear()
            else:
                text += self._spellings[root]
            masks_by_offset[len(text)] = compute_mask(matcher)
        if num_consumed == 0:
            return nothing_forced
        matcher.rollback(num_consumed)

        likely = self._tokenize(text, previous)
        num_certain_bytes = self._count_certain_bytes(masks_by_offset, len(text))
        offset = 0
        while likely and offset + self._token_lengths[likely[0]] <= num_certain_bytes:
            token = likely.pop(0)
            forced.append(token)
            offset += self._token_lengths[token]
        if not forced or matcher.validate_tokens(forced) < len(forced):
            return Continuation(forced=[], mask=first_mask, likely=likely)
        if num_consumed == _MAX_LOOKAHEAD:
            return Continuation(forced=forced, mask=None, likely=likely)
        return Continuation(forced=forced, mask=masks_by_offset.get(offset), likely=likely)

    def _only_allowed_root(self, mask: Mask) -> int | None:
        """Return the token with which all allowed tokens start, if there is one."""
        [indices] = (mask[self._root_bytes] & self._root_bits).nonzero()
        if len(indices) != 1:
            return None
        return int(self._roots[indices[0]])

    def _tokenize(self, text: bytes, previous: int | None) -> list[int]:
        """Return the tokens of `text`, or none if the tokenizer would change the text.

        The text is tokenised behind the token `previous`, if that one then stays as it is.
        """
        if not text:
            return []
        with_previous: list[int] = []
        if previous is not None and previous not in self._special:
            with_previous = self._trie.tokenize_bytes(self._spellings[previous] + text)
        if with_previous and with_previous[0] == previous:
            tokens = with_previous[1:]
        else:
            tokens = self._trie.tokenize_bytes(text)
        if b"".join(self._spellings[token] for token in tokens) != text:
            return []
        return tokens

    def _count_certain_bytes(self, masks_by_offset: dict[int, Mask], text_length: int) -> int:
        """Return the first offset at which an allowed token would run past the forced text."""
        for offset, mask in masks_by_offset.items():
            if offset >= text_length:
                continue
            too_long = self._tokens_longer_than(text_length - offset, mask_size=len(mask))
            if (mask & too_long).any():
                return offset
        return text_length

    def _tokens_longer_than(self, length: int, mask_size: int) -> Mask:
        """Return the mask of the tokens with more than `length` bytes, padded to `mask_size`."""
        if length not in self._longer_token_masks:
            mask = np.packbits(self._token_lengths > length, bitorder="little")
            self._longer_token_masks[length] = np.pad(mask, (0, mask_size - len(mask)))
        return self._longer_token_masks[length]


def _find_roots(spellings: Sequence[bytes], special: Set[int]) -> list[int]:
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
