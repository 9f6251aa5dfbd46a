"""A prompt as a router sent it, for KV events. A worker thread builds it, and it never changes."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RoutedPrompt:
    """Relates a router's tokens to a sequence's. They differ if placeholders were expanded."""

    tenant: str | None
    unexpanded_ids: tuple[int, ...] = ()  # This is empty if the router has the sequence's tokens.
    num_same_tokens: int = 0  # So many tokens at the start are the same for both.
    num_added_tokens: int = 0  # The expansion made the prompt longer by so many.

    def position_in_sequence(self, position: int) -> int:
        """Return where the sequence has one of the router's tokens.

        For a token between two media items, the result is later than that. Its block then counts
        as cached a little later, and as evicted a little sooner, than it is.
        """
        if position < self.num_same_tokens:
            return position
        return position + self.num_added_tokens

    def tokens_between(self, start: int, end: int, sequence_ids: list[int]) -> tuple[int, ...]:
        """Return a range of the router's tokens, which go on with those that were generated."""
        from_prompt = self.unexpanded_ids[start:end]
        rest_start = start + len(from_prompt) + self.num_added_tokens
        return (*from_prompt, *sequence_ids[rest_start : end + self.num_added_tokens])
