"""Turns tokens into text as they come, holding back only what could still change."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """Holds back an unfinished character, and any ending that may grow into a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        # A token's text depends on its neighbour (a leading space is dropped at the start), so
        # the window keeps the tokens last read in front of the unread ones.
        self._window: list[int] = []
        self._read = 0
        self._read_length = 0
        self._held = ""
        self.stop: str | None = None  # the one that ended the text

    def add(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. With `last`, everything that is left."""
        if token is not None:
            self._window.append(token)
        fresh = self._decode(self._window)[self._read_length :]
        if fresh.endswith("\ufffd") and not last:
            # A stop string may already be whole, ahead of the unfinished character.
            return self._cut(self._held + fresh.rstrip("\ufffd")) if may_stop else ""
        if fresh:
            del self._window[: self._read]
            self._read, self._read_length = len(self._window), len(self._decode(self._window))
        text = self._held + fresh
        before_stop = self._cut(text) if may_stop else ""
        if self.stop:
            return before_stop
        certain = len(text) if last else self._certain(text)
        self._held = text[certain:]
        return text[:certain]

    def _cut(self, text: str) -> str:
        """What precedes the first stop string, if there is one."""
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        end, self.stop = min(found, default=(0, None))
        return text[:end]

    def _certain(self, text: str) -> int:
        for at in range(len(text) if self._stops else 0):
            ending = text[at:]
            if any(stop.startswith(ending) for stop in self._stops):
                return at
        return len(text)
