"""Asks the engine in this process. It runs on the event loop."""

from collections.abc import Callable
from typing import Any

from engine import Engine, RawPrompt, StartupError
from frontends._commands.convert.model.protocol import Question, Reply

# On a CPU the vision tower takes one page at a time, so more than this would only wait in memory.
_MAX_CONCURRENT_CPU_PAGES = 16


class LocalModel:
    """Is the `Model` of a running engine."""

    def __init__(self, engine: Engine) -> None:
        info = engine.info
        assert info is not None
        if "image" not in info.placeholder_token_ids:
            raise StartupError(f"model: {engine.settings.model!r} takes no images")
        self._engine = engine
        self.name = info.architectures[0] if info.architectures else engine.settings.model
        self.max_model_len: int | None = info.max_model_len
        self.max_concurrent_pages = min(engine.settings.max_num_seqs, engine.settings.max_requests)
        if info.device == "cpu":
            self.max_concurrent_pages = min(self.max_concurrent_pages, _MAX_CONCURRENT_CPU_PAGES)

    async def count_tokens(self, text: str) -> int:
        tokens = await self._engine.tokenize(RawPrompt(text))
        return len(tokens.token_ids)

    async def answer(self, question: Question, should_end: Callable[[str], bool]) -> Reply:
        parts = [
            {"type": "image", "image": question.png},
            {"type": "text", "text": question.prompt},
        ]
        chat: list[dict[str, Any]] = [{"role": "user", "content": parts}]
        stream = self._engine.stream(chat, question.params, reasoning_effort="none")
        text = ""
        num_tokens = 0
        async with stream:
            async for output in stream:
                text += output.text
                num_tokens += len(output.token_ids)
                if output.finish_reason or should_end(text):
                    return Reply(text, output.finish_reason, num_tokens)
        raise AssertionError("a stream ends with a finish reason")
