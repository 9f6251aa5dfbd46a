"""Runs the real server, with a model that tries to say the script that a request's `seed` picks.

A grammar still has the last word.
"""

import os

from tokenizers import Tokenizer

from engine._sampling.sampler import Sampler
from frontends.cli import main


def call(name, arguments):
    """Return a call in Qwen's JSON format."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TRICKY = r'{"city": "Zürich }\n</tool_call>", "days": [1, {"a": {}}]}'
SCRIPTS = (
    "It is 1 < 2, and <tool> is no call.\n",
    "Let me look.\n" + call("weather", TRICKY) + "\n" + call("clock", "{}"),
    call("unknown", "{}"),
    '{"seller": "<tool_", "currency": "EUR", "total": 5}',
    "Is it {red}? Yes.\n</think>\n\nRed. Or so.",
    "Is it {red}? Yes.\n</think>\n\n<tool_call>\n<function=zoom>\n<parameter=on>\n5\n</parameter>\n"
    "<parameter=by>\n5\n</parameter>\n</function>\n</tool_call>",
    "<|channel>thought\nIs it {red}? Yes.<channel|>Red.",
    "<|channel>thought\nIs it {red}? Yes.<channel|>"
    '<|tool_call>call:zoom{on:<|"|>5<|"|>,by:5}<tool_call|>',
    "Is it {red}? Yes.\n</think>\n\nZooming.\n<tool_call>\n<function=zoom>\n<parameter=on>\n5\n"
    "</parameter>\n<parameter=by>\n5\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n"
    "<function=zoom>\n<parameter=by>\n2\n</parameter>\n</function>\n</tool_call>",
    "Is it <tool_call> here?\n</think>\n\nCalls start with `<tool_call>`.",
    "Is it {red}? Yes.\n<tool_call>\n<function=zoom>\n<parameter=on>\n5\n</parameter>\n"
    "<parameter=by>\n5\n</parameter>\n</function>\n</tool_call>",
    call("clock", "{}"),
)
TALK, TWO_CALLS, UNKNOWN_TOOL, INVOICE = range(4)
THINKS, XML_CALL, CHANNEL, GEMMA_CALL, XML_CALLS = range(4, 9)
MENTIONS, CALL_IN_THOUGHT, ONE_CALL = range(9, len(SCRIPTS))
BREAKS = -1  # This says the last script, but its logits are NaN after the first token.

if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(os.environ["FOVEAL_MODEL"] + "/tokenizer.json")
    scripts = [tokenizer.encode(script + "<|im_end|>").ids for script in SCRIPTS]
    original = Sampler.choose

    def choose(self, logits):
        script = scripts[self.params.seed]
        logits = logits.copy()
        count = getattr(self, "num_chosen", 0)
        self.num_chosen = count + 1
        logits[script[min(count, len(script) - 1)]] += 1000
        if self.params.seed == BREAKS and count:
            logits[:] = float("nan")
        return original(self, logits)

    Sampler.choose = choose
    # A plain sampler would not be asked to choose.
    Sampler.is_argmax = property(lambda self: False, lambda self, plain: None)
    main()
