"""How the chats of a model and of each of its adapters are written, and where replies end."""

import logging
from collections.abc import Mapping
from copy import copy
from pathlib import Path

import msgspec

from engine._api.errors import StartupError
from engine._models import generation
from engine._models.families.family import Family
from engine._models.files import read_json
from engine._models.marks import Marks, find_marks
from engine._models.templates import (
    default_template,
    find_template,
    find_tool_template,
    named_template,
    use_published_template,
    use_template,
    use_tool_template,
)
from engine._models.tokenizer import Tokenizer

log = logging.getLogger("foveal")


class ChatFormat(msgspec.Struct, frozen=True, eq=False):
    """A chat template with its marks, and the tokens that end a reply."""

    family: Family  # Its processor has the template. An adapter's is a copy without towers.
    marks: Marks
    eos_token_ids: tuple[int, ...]


def load_chat_formats(
    family: Family,
    tokenizer: Tokenizer,
    folder: Path,
    adapters: Mapping[str, Path],
    given_template: str | None,
) -> dict[str | None, ChatFormat]:
    """Return each adapter's format by its name, and the model's own under None.

    A `given_template` replaces every other. Call this before the towers are loaded.
    """
    takes_parts = bool(family.placeholders)
    # A trainer saves the model's own template beside an adapter too, from either of these.
    owners = (family.processor, family.tokenizer)
    unchanged = {None, *(default_template(owner.chat_template) for owner in owners)}
    unchanged_for_tools = {None, named_template(family.tokenizer.chat_template, "tool_use")}
    if given_template is None:
        use_published_template(family.processor, folder, takes_parts)
        marks = find_marks(family.processor.chat_template, family.tokenizer.chat_template)
    else:
        use_template(family.processor, given_template, takes_parts, "chat_template")
        marks = find_marks(given_template)
    ends = generation.end_tokens(folder, family.config)
    base = _chat_format(family, tokenizer, marks, {*ends, family.tokenizer.eos_token_id})

    formats: dict[str | None, ChatFormat] = {None: base}
    for name, adapter in adapters.items():
        source = f"lora_modules: {name!r}"
        template = find_template(adapter, takes_parts, source)
        tool_template = find_tool_template(adapter, source)
        is_unchanged = template in unchanged or template == given_template
        if is_unchanged and tool_template in unchanged_for_tools:
            template = tool_template = None
        elif given_template is not None:
            log.warning("The chat_template setting replaces the template of the adapter %r", name)
            template = tool_template = None
        elif template is None:
            template = default_template(family.processor.chat_template) or tool_template
        formats[name] = _adapter_format(base, tokenizer, adapter, template, tool_template, source)
    return formats


def _adapter_format(
    base: ChatFormat,
    tokenizer: Tokenizer,
    folder: Path,
    template: str | None,
    tool_template: str | None,
    source: str,
) -> ChatFormat:
    """Return the model's format, with the template and the end tokens saved beside an adapter."""
    end_text = read_json(folder / "tokenizer_config.json").get("eos_token")
    if isinstance(end_text, dict):
        end_text = end_text.get("content")
    for added in read_json(folder / "tokenizer.json").get("added_tokens", ()):
        text = added["content"]
        is_used = text == end_text or text in (template or "") or text in (tool_template or "")
        if is_used and tokenizer.mark_id(text) != added["id"]:
            raise StartupError(
                f"{source} uses the token {text!r}, which its tokenizer adds to the model's; "
                "merge it into the model, and serve that"
            )
    stated = read_json(folder / generation.FILE).get("eos_token_id")
    ends = {*base.eos_token_ids, tokenizer.mark_id(end_text or "")}
    ends |= generation.token_set(stated, source)
    if template is None:
        return _chat_format(base.family, tokenizer, base.marks, ends)

    family = copy(base.family)
    family.processor = copy(family.processor)
    takes_parts = bool(family.placeholders)
    use_template(family.processor, template, takes_parts, f"{source} has a chat template")
    if tool_template is None:
        return _chat_format(family, tokenizer, find_marks(template), ends)
    renderer = family.processor
    if takes_parts:  # A processor renders only its default template.
        renderer = family.processor.tokenizer = copy(family.tokenizer)
    use_tool_template(renderer, template, tool_template, f"{source} has a tool_use template")
    marks = find_marks(family.processor.chat_template, renderer.chat_template)
    return _chat_format(family, tokenizer, marks, ends)


def _chat_format(
    family: Family, tokenizer: Tokenizer, marks: Marks, ends: set[int | None]
) -> ChatFormat:
    vocab_size = family.config.get_text_config().vocab_size
    sampled = [token for token in ends if token is not None and 0 <= token < vocab_size]
    marks = _without_unknown_tokens(marks, tokenizer, vocab_size)
    return ChatFormat(family, marks, tuple(sorted(sampled)))


def _without_unknown_tokens(marks: Marks, tokenizer: Tokenizer, vocab_size: int) -> Marks:
    """Drop the marks that the model cannot write, as their tokens have no embedding."""

    def can_write(*texts: str) -> bool:
        return all(token < vocab_size for text in texts for token in tokenizer.encode(text))

    if marks.thought and not can_write(*msgspec.structs.astuple(marks.thought)):
        marks = msgspec.structs.replace(marks, thought=None)
    if marks.calls and not can_write(*marks.calls.tokens):
        marks = msgspec.structs.replace(marks, calls=None)
    return marks
