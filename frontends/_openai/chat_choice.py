"""Writes one choice of a chat completion, for `CompletionWriter`, and runs wherever that does."""

from engine import Output
from frontends._openai.fields import Json
from frontends._openai.logprobs import chat_logprob
from frontends._server.tool_calls.parser import CallDelta, CallParser


class ChatChoiceWriter:
    """A writer of one choice: its whole `message`, or a `delta` for each streamed output.

    With `legacy_functions`, the caller sent `functions`, and gets a `function_call` back.
    """

    def __init__(
        self,
        parser: CallParser,
        *,
        streamed: bool,
        include_reasoning: bool,
        include_token_ids: bool,
        legacy_functions: bool,
        echoed_text: str,
    ) -> None:
        self._parser = parser
        self._streamed = streamed
        self._include_reasoning = include_reasoning
        self._include_token_ids = include_token_ids
        self._legacy_functions = legacy_functions
        self._echoed_text = echoed_text
        self._is_first_output = True
        self._has_text = False

    def write(self, output: Output) -> Json:
        """Return the choice's fields for its next output."""
        message_key = "delta" if self._streamed else "message"
        choice: Json = {
            message_key: self._write_message(output),
            "logprobs": output.logprobs,
            "finish_reason": output.finish_reason,
        }
        if output.logprobs:
            choice["logprobs"] = {"content": [chat_logprob(token) for token in output.logprobs]}
        if output.finish_reason == "stop" and self._parser.has_complete_calls:
            choice["finish_reason"] = "function_call" if self._legacy_functions else "tool_calls"
        if self._include_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _write_message(self, output: Output) -> Json:
        text, deltas = self._parser.feed(output)
        self._has_text = self._has_text or bool(text)
        if self._parser.text_after_calls:
            gap = "\n\n" if self._has_text else ""
            text += gap + self._parser.text_after_calls
        message: Json = {}
        if self._is_first_output:
            self._is_first_output = False
            message["role"] = "assistant"
            text = self._echoed_text + text
        only_calls = self._parser.num_calls > 0 and not text
        message["content"] = None if only_calls else text
        if output.reasoning and self._include_reasoning:
            # The first is vLLM's name, and the second is SGLang's.
            message["reasoning"] = output.reasoning
            message["reasoning_content"] = output.reasoning
        elif not self._streamed:
            # As in vLLM. OpenAI's Python client raises for an extra field that a reply lacks.
            message["reasoning"] = None
        if deltas:
            calls = [self._write_call(delta) for delta in deltas]
            if self._legacy_functions:
                message["function_call"] = calls[0]["function"]
            else:
                message["tool_calls"] = calls
        return message

    def _write_call(self, delta: CallDelta) -> Json:
        call: Json = {"index": delta.index} if self._streamed else {}
        call["function"] = {"arguments": delta.arguments}
        if delta.name:
            call["function"]["name"] = delta.name
            call["id"] = delta.id
            call["type"] = "function"
        return call
