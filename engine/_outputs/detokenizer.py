"""Turns tokens into text as they come, holding back only what could still change."""

from collections.abc import Callable, Container, Sequence

from engine._models.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_WINDOW = 16  # tokens


class Detokenizer:
    """Holds back an unfinished character, and any ending that may grow into a stop string.

    The text goes on from the tokens of `before`, which decide whether it starts with a space.
    It leaves out special tokens other than those `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        before: Sequence[int] = (),
        shown: Container[int] = (),
        keep_stop: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops, self._shown, self._keep_stop = stops, shown, keep_stop
        # A token's text depends on its neighbour (a leading space is dropped at the start), so
        # the window keeps the tokens last read in front of the unread ones.
        self._window = list(filter(tokenizer.has_text, before[-_LONGEST_WINDOW:]))
        if tokenizer.decode(self._window).endswith(_UNFINISHED):
            self._window = []
        self._stream: Callable[[int], str | None] | None = tokenizer.decode_after(self._window)
        self._read = self._read_length = 0
        self._held = ""
        self.stop: str | None = None  # the one that ended the text

    def add(self, token: int | None, last: bool, may_stop: bool = True, lead: str = "") -> str:
        """The text that is now certain. With `last`, everything that is left.

        `lead` is text that comes before the token's, and has no token of its own.
        """
        fresh = ahead = ""
        if token is not None and self._tokenizer.has_text(token, self._shown):
            if self._stream is not None:
                try:
                    fresh = self._stream(token) or ""
                except Exception:  # a stray byte has changed the text before it
                    fresh = ""
            if fresh:
                self._window = [token]
            else:
                fresh, ahead = self._add_slowly([token], last)
        elif last and self._stream is None:
            fresh, ahead = self._add_slowly([], last)
        if not self._stops:
            return lead + fresh
        text = self._held + lead + fresh
        # A stop string may already be whole, ahead of an unfinished character.
        before_stop = self._cut(text + ahead) if may_stop else ""
        if self.stop:
            return before_stop
        certain = len(text) if last else self._certain(text)
        self._held = text[certain:]
        return text[:certain]

    def _add_slowly(self, tokens: list[int], last: bool) -> tuple[str, str]:
        """Text that is certain, and text that precedes an unfinished character.

        The tokenizer's stream shows neither, and takes ever longer until the character ends.
        """
        decode = self._tokenizer.decode
        if self._stream is not None:
            self._read, self._read_length = len(self._window), len(decode(self._window))
            self._stream = None
        self._window += tokens
        fresh = decode(self._window)[self._read_length :]
        if last:
            return fresh, ""
        if fresh and not fresh.endswith(_UNFINISHED):
            del self._window[: self._read]
            self._stream = self._tokenizer.decode_after(self._window)
            return fresh, ""
        if len(self._window) - self._read < _LONGEST_WINDOW:
            return "", fresh.rstrip(_UNFINISHED)
        # Only the last character can still change, and it began within three tokens.
        self._window, self._read = self._window[-3:], 0
        self._read_length = len(decode(self._window).removesuffix(_UNFINISHED))
        return fresh.removesuffix(_UNFINISHED), ""

    def _cut(self, text: str) -> str:
        """What precedes the first stop string, if there is one."""
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        end, self.stop = min(found, default=(0, None))
        return text[:end] + (self.stop if self.stop and self._keep_stop else "")

    def _certain(self, text: str) -> int:
        for at in range(len(text)):
            ending = text[at:]
            if any(stop.startswith(ending) for stop in self._stops):
                return at
        return len(text)
