"""Turns the engine's outputs into Triton's output tensors, on the event loop."""

from collections.abc import Awaitable, Callable, Sequence

from engine import Output
from frontends._server.choices import Choices
from frontends._server.errors import StoppedError
from frontends._triton.request import TritonRequest

# This maps the name of each output tensor to its only value.
OutputValues = dict[str, str | float]


class TritonReply:
    """Produces the responses to one request. It has no reference to the request's images."""

    def __init__(
        self, request: TritonRequest, choices: Choices, output_names: Sequence[str]
    ) -> None:
        self.model = request.model
        self.id = request.id
        self._choices = choices
        self._output_names = output_names
        self._cumulative_logprob = 0.0
        self._text = ""
        if not request.scalar("sampling_param_exclude_input_from_output"):
            self._text = request.scalar("text_input")

    async def read_all(self) -> OutputValues:
        """Wait for all candidates, and return the response for the most probable one."""
        outputs = await self._choices.read_all()
        if any(output.finish_reason == "abort" for output in outputs):
            raise StoppedError
        best = max(outputs, key=_sum_logprobs)
        return self._accumulate(best)

    async def relay(self, write: Callable[[OutputValues, bool], Awaitable[None]]) -> None:
        """Call `write` with each response, and with whether it is the last."""
        if not self._choices.streamed:
            values = await self.read_all()
            await write(values, True)
            return

        def write_output(index: int, output: Output) -> Awaitable[None]:
            is_last = bool(output.finish_reason)
            return write(self._accumulate(output), is_last)

        await self._choices.relay(write_output)

    def _accumulate(self, output: Output) -> OutputValues:
        """Add an output to the totals, and return the next response.

        As in the llmapi backend, the text is cumulative, and a missing reason is the string "None".
        """
        self._text += output.text
        self._cumulative_logprob += _sum_logprobs(output)
        finish_reason = output.finish_reason
        stop_reason = output.stop_reason
        values: OutputValues = {
            "text_output": self._text,
            "finish_reason": "cancelled" if finish_reason == "abort" else str(finish_reason),
            "stop_reason": stop_reason if isinstance(stop_reason, str) else "None",
            "cumulative_logprob": self._cumulative_logprob,
        }
        return {name: values[name] for name in self._output_names}


def _sum_logprobs(output: Output) -> float:
    if not output.logprobs:
        return 0
    return sum(token.logprob for token in output.logprobs)
