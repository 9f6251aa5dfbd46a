"""Says whether a prompt and its reply fit the model's context. Any thread may use this module."""

import msgspec

from engine._api.errors import ContextLengthError

# A reply of no stated length is allowed this many tokens, unless the context is short.
DEFAULT_REPLY_TOKENS = 1024


class TokenBudget(msgspec.Struct, frozen=True):
    """The model's context, and the claims of a prompt's text and of its reply on it."""

    max_model_len: int
    num_text_tokens: int = 0  # This is 0 unless the budget is for the prompt's media alone.
    max_tokens: int | None = None
    count_only: bool = False  # A prompt that is only counted need not fit.
    min_reply_tokens: int = 1  # This is 0 for a prompt that gets no reply.

    @property
    def max_prompt_tokens(self) -> int:
        """Return the length of the longest prompt that leaves the reply its tokens."""
        if self.max_tokens:
            return self.max_model_len - self.max_tokens
        if self.min_reply_tokens:
            return self.max_model_len - min(DEFAULT_REPLY_TOKENS, self.max_model_len // 4)
        return self.max_model_len

    def check(self, num_tokens: int, exact: bool = False) -> None:
        """Raise unless the text, `num_tokens` more, and the shortest reply fit the context.

        Without `exact`, the error calls the count a lower bound.
        """
        total = self.num_text_tokens + num_tokens
        if self.count_only or total + self.min_reply_tokens <= self.max_model_len:
            return
        reason = f"it has {total} tokens" if exact else f"it has at least {total} tokens"
        if self.min_reply_tokens:
            reason += ", with no tokens left for a reply"
        raise ContextLengthError(self.overflow_message(reason), "messages")

    def fits(self, num_media_tokens: int) -> bool:
        """Return whether the text, the media and the reply that was asked for fit the context."""
        if self.count_only:
            return True
        total = self.num_text_tokens + num_media_tokens + self._num_reply_tokens()
        return total <= self.max_model_len

    def overflow_message(self, reason: str) -> str:
        """Return the refusal, in words that LiteLLM, LangChain and Anthropic's clients look for."""
        limit = f"this model's maximum context length is {self.max_model_len} tokens"
        return f"the prompt is too long, as {reason}, and {limit}"

    def _num_reply_tokens(self) -> int:
        """Return `max_tokens`, unless that leaves the media under a quarter of the context.

        Such a `max_tokens` is refused later under its own name, so the media is not blamed.
        """
        if not self.max_tokens:
            return self.min_reply_tokens
        for_media = self.max_model_len - self.num_text_tokens - self.max_tokens
        if for_media < self.max_model_len // 4:
            return self.min_reply_tokens
        return self.max_tokens
