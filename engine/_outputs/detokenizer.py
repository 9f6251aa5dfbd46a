"""Turns a reply's tokens into text as they come. It runs on the scheduler thread.

Text that has been sent cannot be taken back, so two kinds of ending are held back: a character
whose bytes are not all there yet, and text that may still grow into a stop string.

For example, with the stop string "END":

    token       returned    held back
    "one E"     "one "      "E"
    "N"         ""          "EN"
    "x EN"      "ENx "      "EN"        The first "EN" did not become a stop string.
    "D more"    ""                      `stop` is now "END", and " more" is dropped.
"""

from collections.abc import Callable, Container, Sequence

from engine._models.tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"  # An unfinished character decodes to this.
_MAX_WINDOW_TOKENS = 16


class Detokenizer:
    """Decodes one text incrementally, and ends it at the first stop string.

    The text continues the tokens in `preceding`, which decide whether it starts with a space. It
    leaves out special tokens other than those in `shown`. With `keep_stop`, the stop string is
    part of the text. Once one has been found, `stop` holds it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        preceding: Sequence[int] = (),
        shown: Container[int] = (),
        keep_stop: bool = False,
    ) -> None:
        self.stop: str | None = None
        self._tokenizer = tokenizer
        self._stops = stops
        self._shown = shown
        self._keep_stop = keep_stop
        self._held_text = ""  # This may be the start of a stop string.

        # A token's text depends on its neighbour, as a leading space is dropped at the start. So
        # the window has the tokens that were read last, followed by any that are still unread.
        self._window = list(filter(tokenizer.has_text, preceding[-_MAX_WINDOW_TOKENS:]))
        if tokenizer.decode(self._window).endswith(_REPLACEMENT_CHARACTER):
            self._window = []
        # The tokenizer's stream is the fast path. It is None while `_decode_window` stands in.
        self._stream: Callable[[int], str | None] | None = tokenizer.decode_after(self._window)
        # These measure the part of the window that has been read, while there is no stream.
        self._num_read_tokens = 0
        self._num_read_characters = 0

    def add(self, token: int | None, last: bool, may_stop: bool = True, prefix: str = "") -> str:
        """Add a token, if there is one, and return the text that has become certain.

        With `last`, nothing is held back. Without `may_stop`, a stop string is ordinary text.
        `prefix` is text that comes before the token's, and has no token of its own.
        """
        new_text = ""
        peeked_text = ""
        if token is not None and self._tokenizer.has_text(token, self._shown):
            if self._stream is not None:
                try:
                    new_text = self._stream(token) or ""
                except Exception:  # A stray byte has changed the text before it.
                    new_text = ""
            if new_text:
                self._window = [token]
            else:
                new_text, peeked_text = self._decode_window([token], last)
        elif last and self._stream is None:
            new_text, peeked_text = self._decode_window([], last)
        if not self._stops:
            return prefix + new_text

        text = self._held_text + prefix + new_text
        # A stop string may already be whole, ahead of an unfinished character.
        text_before_stop = self._cut_at_stop(text + peeked_text) if may_stop else ""
        if self.stop:
            return text_before_stop
        num_certain = len(text) if last else self._find_partial_stop(text)
        self._held_text = text[num_certain:]
        return text[:num_certain]

    def _decode_window(self, tokens: list[int], last: bool) -> tuple[str, str]:
        """Add the tokens to the window, and decode all of it.

        Return the new text, and the text that precedes an unfinished character. The latter is only
        a peek: a later call returns it again as new text. The tokenizer's stream shows neither
        while a character is unfinished, and takes ever longer until that character ends.
        """
        decode = self._tokenizer.decode
        if self._stream is not None:
            self._num_read_tokens = len(self._window)
            self._num_read_characters = len(decode(self._window))
            self._stream = None
        self._window += tokens
        unread_text = decode(self._window)[self._num_read_characters :]
        if last:
            return unread_text, ""
        if unread_text and not unread_text.endswith(_REPLACEMENT_CHARACTER):
            del self._window[: self._num_read_tokens]
            self._stream = self._tokenizer.decode_after(self._window)
            return unread_text, ""
        if len(self._window) - self._num_read_tokens < _MAX_WINDOW_TOKENS:
            return "", unread_text.rstrip(_REPLACEMENT_CHARACTER)

        # The window is full. Only the last character can still change, and it began within three
        # tokens, so everything before it is released.
        self._window = self._window[-3:]
        self._num_read_tokens = 0
        self._num_read_characters = len(decode(self._window).removesuffix(_REPLACEMENT_CHARACTER))
        return unread_text.removesuffix(_REPLACEMENT_CHARACTER), ""

    def _cut_at_stop(self, text: str) -> str:
        """Set `stop` to the first stop string in the text, and return the text that it ends.

        If there is none, return an empty string.
        """
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start, stop))
        if not matches:
            self.stop = None
            return ""
        start, self.stop = min(matches)
        if self._keep_stop:
            return text[:start] + self.stop
        return text[:start]

    def _find_partial_stop(self, text: str) -> int:
        """Return where the longest ending that begins a stop string starts, or else the length."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                return start
        return len(text)
