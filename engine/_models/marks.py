"""The marks of thoughts and tool calls, as a model's chat template shows them."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from transformers.utils.chat_template_utils import render_jinja_template

from engine._api.results import ToolCallFormat


class ThoughtMarks(msgspec.Struct, frozen=True):
    opening: str
    closing: str
    label: str = ""  # follows the opening, and is no part of the thought
    gap: str = ""  # follows the closing, and is no part of the answer
    lead: str = ""  # The model may write this token before the opening.


class CallMarks(msgspec.Struct, frozen=True):
    format: ToolCallFormat
    signs: tuple[str, ...]  # all of these are in its template
    tokens: tuple[str, ...]  # the first opens a call
    shape: str = ""  # If its template writes the sample call, this pattern is found there.


MISTRAL_THOUGHT = ThoughtMarks("[THINK]", "[/THINK]")
_GLM_THOUGHT = ThoughtMarks("<think>", "</think>", gap="\n\n", lead="\n")
_THOUGHTS = (
    ThoughtMarks("<think>", "</think>", gap="\n\n"),
    ThoughtMarks("<|channel>", "<channel|>", label="thought\n"),
    MISTRAL_THOUGHT,
)

_NAME = "sample_function"
_ID = "sample123"  # Mistral's templates take only nine letters and digits.
_TAG = "<tool_call>"
_QWEN = (_TAG, "</tool_call>")
_GLM = (*_QWEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>')
_LLAMA = ("<|python_start|>", "<|python_end|>")
_MISTRAL = ("[TOOL_CALLS]", "[ARGS]")
_JSON_CALL = rf'\{{\s*"name":\s*"{_NAME}",\s*"arguments"'
_CALLS = (  # the first that fits
    CallMarks("qwen_xml", (_TAG, "<function="), _QWEN, rf"{_TAG}\s*<function={_NAME}>"),
    CallMarks("glm", (_TAG, "<arg_key>"), _GLM, rf"{_TAG}{_NAME}\n<arg_key>"),
    CallMarks("glm_compact", (_TAG, "<arg_key>"), (_TAG,), f"{_TAG}{_NAME}<arg_key>"),
    CallMarks("qwen", (_TAG,), _QWEN, rf"{_TAG}\s*{_JSON_CALL}"),
    CallMarks("gemma4", _GEMMA[:1], _GEMMA, rf"<\|tool_call>call:{_NAME}"),
    CallMarks("mistral", _MISTRAL, _MISTRAL, rf"CALLS\]{_NAME}(\[CALL_ID\]{_ID})?\[ARGS\]"),
    CallMarks("mistral_json", _MISTRAL[:1], _MISTRAL[:1], rf"CALLS\] ?\[{_JSON_CALL}"),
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
    if thought and thought.opening == _GLM_THOUGHT.opening and "[gMASK]" in text:
        thought = _GLM_THOUGHT
    calls = _calls(template)
    if calls:
        return Marks(thought, calls)
    calls = _calls(tokenizers_template)
    return Marks(thought, calls, tools_in_tokenizer=calls is not None)


def _calls(template: object) -> CallMarks | None:
    """Return the template's format. Formats share tags, so it must also write a call that way."""
    if isinstance(template, dict):  # `transformers` chooses among named templates like this
        template = template.get("tool_use", template.get("default"))
    source = str(template)
    fitting = [each for each in _CALLS if all(sign in source for sign in ("tools", *each.signs))]
    if not fitting:
        return None
    sample = _with_sample_call(source)
    if _NAME in sample:
        return next((each for each in fitting if re.search(each.shape, sample)), None)
    if fitting[0].format == "qwen" and _describes_another_format(source):
        return None
    return fitting[0]


def _describes_another_format(source: str) -> bool:
    """Return whether the template has examples between Qwen's tags, but none with Qwen's keys."""
    examples = re.findall(rf"{_TAG}(.*?)</tool_call>", source, re.DOTALL)
    examples = [each for each in examples if re.search(r"\w\w", each) and "{{" not in each]
    return bool(examples) and not any("arguments" in each for each in examples)


def _with_sample_call(source: str) -> str:
    """Return the prompt of a chat with one call, or nothing if the template cannot write it."""
    function = {"name": _NAME, "arguments": {"key": "value"}}
    call = {"id": _ID, "type": "function", "function": function}
    chat: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    with suppress(Exception):  # A template may raise anything.
        rendered = render_jinja_template([chat], chat_template=source, bos_token="", eos_token="")
        return str(rendered[0][0])
    return ""
