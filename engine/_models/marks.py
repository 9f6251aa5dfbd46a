"""Finds at start-up, from a model's chat template, how it marks its thoughts and tool calls."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from transformers.utils.chat_template_utils import render_jinja_template

from engine._api.results import ToolCallFormat


class ThoughtMarks(msgspec.Struct, frozen=True):
    """The text that a model writes around its reasoning."""

    opening: str
    closing: str
    label: str = ""  # This follows the opening, and is no part of the thought.
    gap: str = ""  # This follows the closing, and is no part of the answer.
    lead: str = ""  # The model may write this token before the opening.


class CallMarks(msgspec.Struct, frozen=True):
    """A format of tool calls, and how a chat template shows that it has that format."""

    format: ToolCallFormat
    signs: tuple[str, ...]  # The template's source has all of these.
    tokens: tuple[str, ...]  # These delimit a call, which the first one opens.
    sample_pattern: str = ""  # This matches the sample call, if the template can write one.


MISTRAL_THOUGHT = ThoughtMarks("[THINK]", "[/THINK]")
_GLM_THOUGHT = ThoughtMarks("<think>", "</think>", gap="\n\n", lead="\n")
_THOUGHTS = (
    ThoughtMarks("<think>", "</think>", gap="\n\n"),
    ThoughtMarks("<|channel>", "<channel|>", label="thought\n"),
    MISTRAL_THOUGHT,
)

_SAMPLE_NAME = "sample_function"
_SAMPLE_ID = "sample123"  # Mistral's templates take only nine letters and digits.
_TAG = "<tool_call>"
_QWEN = (_TAG, "</tool_call>")
_GLM = (*_QWEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>')
_LFM = ("<|tool_call_start|>", "<|tool_call_end|>")
_LLAMA = ("<|python_start|>", "<|python_end|>")
_MISTRAL = ("[TOOL_CALLS]", "[ARGS]")
_JSON_CALL = rf'\{{\s*"name":\s*"{_SAMPLE_NAME}",\s*"arguments"'
# A template has the first of these formats that fits it.
_CALL_FORMATS = (
    CallMarks("qwen_xml", (_TAG, "<function="), _QWEN, rf"{_TAG}\s*<function={_SAMPLE_NAME}>"),
    CallMarks("glm", (_TAG, "<arg_key>"), _GLM, rf"{_TAG}{_SAMPLE_NAME}\n<arg_key>"),
    CallMarks("glm_compact", (_TAG, "<arg_key>"), (_TAG,), f"{_TAG}{_SAMPLE_NAME}<arg_key>"),
    CallMarks("qwen", (_TAG,), _QWEN, rf"{_TAG}\s*{_JSON_CALL}"),
    CallMarks("gemma4", _GEMMA[:1], _GEMMA, rf"<\|tool_call>call:{_SAMPLE_NAME}"),
    CallMarks(
        "mistral", _MISTRAL, _MISTRAL, rf"CALLS\]{_SAMPLE_NAME}(\[CALL_ID\]{_SAMPLE_ID})?\[ARGS\]"
    ),
    CallMarks("mistral_json", _MISTRAL[:1], _MISTRAL[:1], rf"CALLS\] ?\[{_JSON_CALL}"),
    CallMarks("lfm2", _LFM, _LFM, rf"<\|tool_call_start\|>\[{_SAMPLE_NAME}\(key="),
    CallMarks("llama4_pythonic", ("<|header_start|>", "[func_name"), _LLAMA),
    CallMarks("llama4_json", ("<|header_start|>", '"parameters"'), _LLAMA),
)


class Marks(msgspec.Struct, frozen=True):
    """How a model marks its thoughts and its tool calls, where it has any."""

    thought: ThoughtMarks | None = None
    calls: CallMarks | None = None
    tools_in_tokenizer: bool = False  # Only the tokenizer's template has tools.


def find_marks(template: object, tokenizers_template: object = None) -> Marks:
    """Return the marks in a processor's `template`, or for calls, failing that, its tokenizer's.

    Tokens alone prove nothing: models that never think share tokenizers with those that do.
    """
    thought = _find_thought_marks(str(template))
    calls = _find_call_marks(template)
    if calls:
        return Marks(thought, calls)
    calls = _find_call_marks(tokenizers_template)
    return Marks(thought, calls, tools_in_tokenizer=calls is not None)


def _find_thought_marks(source: str) -> ThoughtMarks | None:
    for marks in _THOUGHTS:
        if marks.opening in source or marks.closing in source:
            is_glm = marks.opening == _GLM_THOUGHT.opening and "[gMASK]" in source
            return _GLM_THOUGHT if is_glm else marks
    return None


def _find_call_marks(template: object) -> CallMarks | None:
    """Return the template's format. Formats share tags, so it must also write a call that way."""
    if isinstance(template, dict):  # `transformers` chooses among named templates like this.
        template = template.get("tool_use", template.get("default"))
    source = str(template)
    if "tools" not in source:
        return None
    fitting = [marks for marks in _CALL_FORMATS if all(sign in source for sign in marks.signs)]
    if not fitting:
        return None
    sample = _render_sample_call(source)
    if _SAMPLE_NAME in sample:
        matching = [marks for marks in fitting if re.search(marks.sample_pattern, sample)]
        return matching[0] if matching else None
    if fitting[0].format == "qwen" and _describes_another_format(source):
        return None
    return fitting[0]


def _describes_another_format(source: str) -> bool:
    """Return whether the template has examples between Qwen's tags, but none with Qwen's keys."""
    between_tags = re.findall(rf"{_TAG}(.*?)</tool_call>", source, re.DOTALL)
    examples = [text for text in between_tags if re.search(r"\w\w", text) and "{{" not in text]
    return bool(examples) and not any("arguments" in example for example in examples)


def _render_sample_call(source: str) -> str:
    """Return the prompt of a chat with one call, or nothing if the template cannot write it."""
    function = {"name": _SAMPLE_NAME, "arguments": {"key": "value"}}
    call = {"id": _SAMPLE_ID, "type": "function", "function": function}
    chat: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    with suppress(Exception):  # A template may raise anything.
        rendered = render_jinja_template([chat], chat_template=source, bos_token="", eos_token="")
        return str(rendered[0][0])
    return ""
