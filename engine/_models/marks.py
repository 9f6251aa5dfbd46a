"""The marks of thoughts and tool calls, as a model's chat template shows them."""

import msgspec

from engine._api.results import ToolCallFormat


class ThoughtMarks(msgspec.Struct, frozen=True):
    opening: str
    closing: str
    label: str = ""  # follows the opening, and is no part of the thought
    gap: str = ""  # follows the closing, and is no part of the answer


class CallMarks(msgspec.Struct, frozen=True):
    format: ToolCallFormat
    signs: tuple[str, ...]  # all of these are in its template
    tokens: tuple[str, ...]  # the first opens a call


_THOUGHTS = (
    ThoughtMarks("<think>", "</think>", gap="\n\n"),
    ThoughtMarks("<|channel>", "<channel|>", label="thought\n"),
)
_QWEN = ("<tool_call>", "</tool_call>")
_LLAMA = ("<|python_start|>", "<|python_end|>")
_CALLS = (  # the first that fits
    CallMarks("qwen_xml", ("<tool_call>", "<function="), _QWEN),
    CallMarks("qwen", ("<tool_call>",), _QWEN),
    CallMarks("gemma4", ("<|tool_call>",), ("<|tool_call>", "<tool_call|>", '<|"|>')),
    CallMarks("llama4_pythonic", ("<|header_start|>", "[func_name"), _LLAMA),
    CallMarks("llama4_json", ("<|header_start|>", '"parameters"'), _LLAMA),
)


class Marks(msgspec.Struct, frozen=True):
    thought: ThoughtMarks | None = None
    calls: CallMarks | None = None
    tools_in_tokenizer: bool = False  # only the tokenizer's template has tools


def find_marks(template: object, tokenizers_template: object = None) -> Marks:
    """`template` is the processor's.

    Tokens alone prove nothing: models that never think share tokenizers with those that do.
    """
    text = str(template)
    thought = next((m for m in _THOUGHTS if m.opening in text or m.closing in text), None)
    if (calls := _calls(text)) or not (calls := _calls(str(tokenizers_template))):
        return Marks(thought, calls)
    return Marks(thought, calls, tools_in_tokenizer=True)


def _calls(template: str) -> CallMarks | None:
    fitting = (each for each in _CALLS if all(sign in template for sign in ("tools", *each.signs)))
    return next(fitting, None)
