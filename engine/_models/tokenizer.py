"""Text to tokens and back, such that a special token typed by a user stays text.

A user's text is `escape`d before the chat template sees it: a secret mark goes inside anything
that could start a special token. What is still a special token afterwards is the template's own.
`encode` swaps those for secret aliases, drops the marks, and tokenises the whole string with
special tokens off. Ordinary text thus gets exactly the ids that `transformers` gives it.
"""

import math
import re
import secrets
from collections.abc import Callable, Collection, Container, Iterable
from functools import partial

import tokenizers
from tokenizers.decoders import DecodeStream

from engine._api.errors import InvalidRequestError
from engine._models.long_text import WINDOW, LongText, WindowCache

_MATCHES_NOTHING = "(?!)"


class Tokenizer:
    """A model's tokenizer, which takes over `backend` and reconfigures it once.

    It is safe from any thread, as that configuration never changes again. `placeholders` are
    guarded against as special tokens are.
    """

    def __init__(self, backend: tokenizers.Tokenizer, placeholders: Iterable[str] = ()) -> None:
        added = backend.get_added_tokens_decoder()
        special = {token.content: token_id for token_id, token in added.items() if token.special}
        vocabulary = backend.get_vocab()
        self._backend = backend
        self.special_ids = frozenset(special.values())
        self._added_texts = {token_id: token.content for token_id, token in added.items()}
        self._added_ids = {text: token_id for token_id, text in self._added_texts.items()}
        self._byte_alphabet = _byte_level_alphabet() if _is_byte_level(backend) else None
        self._vocab_size = max(vocabulary.values()) + 1
        self._max_token_length = max(map(len, vocabulary))

        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # This makes it treat them as plain text.
        secret = secrets.token_hex(12)
        self._aliases = {text: f"{secret}x{token_id}x" for text, token_id in special.items()}
        backend.add_tokens(
            [_alias_token(added[special[text]], alias) for text, alias in self._aliases.items()]
        )
        self._special_of_alias = {
            backend.token_to_id(alias): special[text] for text, alias in self._aliases.items()
        }
        # Ids are looked up here, which also lets all of a long prompt's share their int objects.
        num_ids = self._vocab_size + len(self._aliases)
        self._real_ids = [self._special_of_alias.get(token, token) for token in range(num_ids)]
        # SentencePiece puts a space before the start of a text, and none after this character.
        self._mid_text_lead = "" if self._byte_alphabet else "\x02"
        self._long_text = LongText(backend, self._real_ids, self._mid_text_lead)

        # The mark is made of characters from a private-use plane.
        self._mark = "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(8))
        guarded = {*special, *placeholders} or {"<unk>"}
        ordinary = [token.content for token in added.values() if not token.special]
        self._escape_pattern = _escape_pattern(guarded, ordinary)
        self._special_pattern = _special_pattern(guarded, special, self._mark)

    def least_tokens(self, characters: int) -> int:
        """Return a lower bound on a text's tokens, by which a huge one is refused untokenised."""
        return characters // self._max_token_length

    def escape(self, text: str) -> str:
        """Return a user's text, marked so that `encode` finds no special token in it."""
        return self._escape_pattern.sub(rf"\g<0>{self._mark}", text)

    def escaper(self, allowed_ids: Iterable[int]) -> Callable[[str], str]:
        """Return a function like `escape` that leaves these special tokens to be parsed."""
        alternatives = _any_of(self._added_texts[token_id] for token_id in allowed_ids)
        allowed = re.compile(f"({alternatives or _MATCHES_NOTHING})")

        def escape(text: str) -> str:
            pieces = allowed.split(text)  # The allowed tokens are at the odd indices.
            pieces[::2] = map(self.escape, pieces[::2])
            return "".join(pieces)

        return escape

    def added_token_id(self, text: str) -> int | None:
        """Return the id of the added token, special or not, that has this text."""
        return self._added_ids.get(text)

    def specials(self, texts: Iterable[str]) -> dict[str, int]:
        """Return those of the texts that are special tokens, with their ids."""
        return {text: self._added_ids[text] for text in texts if text in self._aliases}

    def encode(
        self,
        text: str,
        add_special_tokens: bool = False,
        most: float = math.inf,
        cache: WindowCache | None = None,
    ) -> list[int]:
        """Return the text's ids. For a long text, it may stop once it has more than `most`."""
        text = self._special_pattern.sub(lambda match: self._aliases.get(match[0], ""), text)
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
        return [self._real_ids[token] for token in encoding.ids]

    def _encode_long(
        self, text: str, add_special_tokens: bool, max_tokens: float, cache: WindowCache | None
    ) -> list[int]:
        # A short sample shows which tokens the backend adds before and after a text.
        sample = self._backend.encode("a", add_special_tokens=add_special_tokens)
        text_indices = [
            index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None
        ]
        ids: list[int] = sample.ids[: text_indices[0]]
        for piece in self._long_text.encode(text, cache):
            ids += piece
            if len(ids) > max_tokens:
                return ids
        ids += sample.ids[text_indices[-1] + 1 :]
        return ids

    def encode_inside(self, text: str) -> list[int]:
        """Return the ids of plain text amid other text, where SentencePiece adds no space."""
        ids = self.encode(self._mid_text_lead + self.escape(text))
        num_lead_tokens = len(self.encode(self._mid_text_lead))
        return ids[num_lead_tokens:]

    def decode(self, ids: list[int]) -> str:
        """Return the text of tokens that all pass `has_text`."""
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def decode_all(self, ids: list[int]) -> str:
        """Return the text of any tokens, with the special ones."""
        known_ids = [token for token in ids if token < self._vocab_size]
        # The batch call is the one that releases the GIL.
        return str(self._backend.decode_batch([known_ids], skip_special_tokens=False)[0])

    def has_text(self, token_id: int, shown: Container[int] = ()) -> bool:
        """Return whether a token adds text to a reply. A special one does only if it is `shown`."""
        # A model may have more rows than its tokenizer has tokens, and those would read as aliases.
        if token_id >= self._vocab_size:
            return False
        return token_id not in self.special_ids or token_id in shown

    def decode_after(self, context: list[int]) -> Callable[[int], str | None]:
        """Return a function that decodes the tokens after `context` one by one.

        It takes tokens that pass `has_text`, and returns None while a character is unfinished.
        """
        return partial(DecodeStream(context).step, self._backend)

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes of one token, which may be only part of a character."""
        if token_id in self._added_texts:
            return str(self._added_texts[token_id]).encode()
        if token_id in self._special_of_alias:
            return b""
        token: str = self._backend.id_to_token(token_id) or ""
        if self._byte_alphabet is not None:
            return b"".join(self._byte_alphabet.get(char) or char.encode() for char in token)
        fallback_byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token)
        if fallback_byte:
            return bytes.fromhex(fallback_byte[1])
        return token.replace("\u2581", " ").encode()


def _guarded_starts(guarded: Collection[str]) -> tuple[str, str]:
    """Return patterns for the first character of any guarded text, and for the first two.

    A pattern that starts with a set of characters lets a search skip all other text quickly.
    """
    first_characters = re.escape("".join({text[0] for text in guarded}))
    return f"[{first_characters}]", _any_of({text[:2] for text in guarded})


def _escape_pattern(guarded: Collection[str], ordinary_tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for each character that could start a guarded text, such as the `<` of `<|`.

    Templates look for ordinary added tokens, such as `<think>`, so those stay whole unless they
    could be taken for a guarded text.
    """
    first_character, opening = _guarded_starts(guarded)
    kept_whole = _any_of(
        token
        for token in ordinary_tokens
        if not any(token.startswith(text) or text.startswith(token) for text in guarded)
    )
    starts_guarded = rf"(?<=(?={opening})(?!{kept_whole or _MATCHES_NOTHING}).)"
    ends_text = r"(?=\s*\Z)"  # The next part could then complete a special token.
    return re.compile(f"{first_character}(?:{starts_guarded}|{ends_text})", re.DOTALL)


def _special_pattern(
    guarded: Collection[str], special: Iterable[str], mark: str
) -> re.Pattern[str]:
    """Return a pattern for the special tokens that `escape` has not marked, the longest first."""
    first_character, opening = _guarded_starts(guarded)
    remainders = "|".join(
        f"(?<={re.escape(text[0])}){re.escape(text[1:])}"
        for text in sorted(special, key=len, reverse=True)
    )
    return re.compile(
        f"{first_character}(?<=(?={opening}).)(?:{remainders or _MATCHES_NOTHING})(?!{mark})",
        re.DOTALL,
    )


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern for any of the texts, which prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _alias_token(token: tokenizers.AddedToken, alias: str) -> tokenizers.AddedToken:
    """Return an ordinary added token that is matched as the special `token` is."""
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
    """Return the byte that each character stands for in a byte-level vocabulary.

    Printable bytes stand for themselves, and the others are numbered on from U+0100.
    """
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in alphabet]
    table = {chr(byte): byte for byte in range(256) if chr(byte) in alphabet}
    table |= {chr(256 + index): byte for index, byte in enumerate(others)}
    return {char: bytes([byte]) for char, byte in table.items()}
