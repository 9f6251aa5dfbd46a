"""Text to tokens and back, such that a special token typed by a user stays text.

A user's text is `escape`d before the chat template sees it: a secret mark goes inside anything
that could start a special token. What is still a special token afterwards is the template's own.
`encode` swaps those for secret aliases, drops the marks, and tokenises the whole string with
special tokens off. Ordinary text thus gets exactly the ids that `transformers` gives it.
"""

import math
import re
import secrets
from collections.abc import Callable, Container, Iterable
from functools import partial

import tokenizers
from tokenizers.decoders import DecodeStream

from engine._api.errors import InvalidRequestError
from engine._models.long_text import WINDOW, LongText, WindowCache


class Tokenizer:
    """Takes over `backend`. Safe from any thread, as its configuration never changes again."""

    def __init__(self, backend: tokenizers.Tokenizer, placeholders: Iterable[str] = ()) -> None:
        added = backend.get_added_tokens_decoder()
        special = {token.content: id_ for id_, token in added.items() if token.special}
        vocabulary = backend.get_vocab()
        self._backend = backend
        self.special_ids = frozenset(special.values())
        self._added = {id_: token.content for id_, token in added.items()}
        self._added_ids = {text: id_ for id_, text in self._added.items()}
        self._byte_level = _byte_level_alphabet() if _is_byte_level(backend) else None
        self._size = max(vocabulary.values()) + 1
        self._longest = max(map(len, vocabulary))
        self._mark = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(8))

        secret = secrets.token_hex(12)
        self._aliases = {text: f"{secret}x{id_}x" for text, id_ in special.items()}
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        backend.add_tokens([_alias(added[special[t]], alias) for t, alias in self._aliases.items()])
        self._ids = {backend.token_to_id(alias): special[t] for t, alias in self._aliases.items()}
        # Ids are looked up here, which also lets all of a long prompt's share their int objects.
        size = self._size + len(self._aliases)
        self._real_ids = [self._ids.get(id_, id_) for id_ in range(size)]
        self._inside = "" if self._byte_level else "\x02"
        self._long_text = LongText(backend, self._real_ids, self._inside)

        guarded = {*special, *placeholders} or {"<unk>"}
        openings = _any_of({text[:2] for text in guarded})
        firsts = re.escape("".join({text[0] for text in guarded}))
        # Templates look for ordinary added tokens, such as `<think>`, so those stay whole.
        ordinary = _any_of(
            token.content
            for token in added.values()
            if not token.special
            and not any(token.content[: len(t)] == t[: len(token.content)] for t in guarded)
        )
        # Both patterns start with a set of characters, which lets a search skip all other text.
        starts_special = rf"(?<=(?={openings})(?!{ordinary or '(?!)'}).)"
        ends_text = r"(?=\s*\Z)"  # The next part could then complete a special token.
        self._opening = re.compile(f"[{firsts}](?:{starts_special}|{ends_text})", re.DOTALL)
        rests = "|".join(
            f"(?<={re.escape(text[0])}){re.escape(text[1:])}"
            for text in sorted(special, key=len, reverse=True)
        )
        self._special = re.compile(
            f"[{firsts}](?<=(?={openings}).)(?:{rests or '(?!)'})(?!{self._mark})", re.DOTALL
        )

    def least_tokens(self, characters: int) -> int:
        """A bound that refuses a huge text without tokenising it."""
        return characters // self._longest

    def escape(self, text: str) -> str:
        return self._opening.sub(rf"\g<0>{self._mark}", text)

    def escaper(self, typed: Iterable[int]) -> Callable[[str], str]:
        """As `escape`, but the special tokens in `typed` are left to be parsed."""
        whole = re.compile(f"({_any_of(self._added[id_] for id_ in typed) or '(?!)'})")

        def escape(text: str) -> str:
            pieces = whole.split(text)
            pieces[::2] = map(self.escape, pieces[::2])
            return "".join(pieces)

        return escape

    def mark_id(self, text: str) -> int | None:
        """The added token, special or not, that is written so."""
        return self._added_ids.get(text)

    def specials(self, texts: Iterable[str]) -> dict[str, int]:
        """Those that are special tokens, with their ids."""
        return {text: self._added_ids[text] for text in texts if text in self._aliases}

    def encode(
        self,
        text: str,
        add_special_tokens: bool = False,
        most: float = math.inf,
        cache: WindowCache | None = None,
    ) -> list[int]:
        """Return the text's ids. For a long text, it may stop once it has more than `most`."""
        text = self._special.sub(lambda found: self._aliases.get(found[0], ""), text)
        text = text.replace(self._mark, "")
        try:
            if len(text) > WINDOW:
                return self._encode_long(text, add_special_tokens, most, cache)
            # The batch call is the one that releases the GIL.
            [encoding] = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError):
            raise InvalidRequestError("the text is not valid Unicode", "messages") from None
        return [self._real_ids[id_] for id_ in encoding.ids]

    def _encode_long(
        self, text: str, add_special_tokens: bool, most: float, cache: WindowCache | None
    ) -> list[int]:
        sample = self._backend.encode("a", add_special_tokens=add_special_tokens)
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        ids: list[int] = sample.ids[: own[0]]
        for piece in self._long_text.encode(text, cache):
            ids += piece
            if len(ids) > most:
                return ids
        ids += sample.ids[own[-1] + 1 :]
        return ids

    def encode_inside(self, text: str) -> list[int]:
        """As plain text amid other text, where SentencePiece puts no space in front of it."""
        return self.encode(self._inside + self.escape(text))[len(self.encode(self._inside)) :]

    def decode(self, ids: list[int]) -> str:
        """Takes tokens that have text."""
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def decode_all(self, ids: list[int]) -> str:
        """With special tokens. The batch call is the one that releases the GIL."""
        known = [id_ for id_ in ids if id_ < self._size]
        return str(self._backend.decode_batch([known], skip_special_tokens=False)[0])

    def has_text(self, id_: int, shown: Container[int] = ()) -> bool:
        """Of the special tokens, only those `shown` have."""
        # A model may have more rows than its tokenizer has tokens; those would read as aliases.
        return id_ < self._size and (id_ not in self.special_ids or id_ in shown)

    def decode_after(self, context: list[int]) -> Callable[[int], str | None]:
        """Takes tokens that have text, one by one. None means that a character is unfinished."""
        return partial(DecodeStream(context).step, self._backend)

    def token_bytes(self, id_: int) -> bytes:
        if id_ in self._added:
            return str(self._added[id_]).encode()
        token: str = "" if id_ in self._ids else self._backend.id_to_token(id_) or ""
        if self._byte_level is not None:
            return b"".join(self._byte_level.get(char) or char.encode() for char in token)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _alias(token: tokenizers.AddedToken, alias: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        alias,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["a", "\u0120b"]) == "a b"


def _byte_level_alphabet() -> dict[str, bytes]:
    """Printable bytes stand for themselves; the others are numbered on from U+0100."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in alphabet]
    table = {chr(byte): byte for byte in range(256) if chr(byte) in alphabet}
    table |= {chr(256 + index): byte for index, byte in enumerate(others)}
    return {char: bytes([byte]) for char, byte in table.items()}
