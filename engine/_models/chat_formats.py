"""Finds how a model and each of its adapters write chats, and where replies end."""

import logging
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


class ChatFormat(msgspec.Struct, frozen=True, eq=False, weakref=True):
    """A chat template with its marks, and the tokens that end a reply."""

    family: Family  # Its `hf_processor` has the template. An adapter's may be a copy.
    marks: Marks
    eos_token_ids: tuple[int, ...]


class _Templates(msgspec.Struct, frozen=True):
    """The chat templates that are saved beside an adapter."""

    default: str | None = None
    tool_use: str | None = None


class ChatFormats:
    """Has the model's own format as `base`, and reads those of adapters on any thread.

    A `template_override` replaces every other template.
    """

    def __init__(
        self, family: Family, tokenizer: Tokenizer, folder: Path, template_override: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._has_override = template_override is not None
        # A trainer saves the model's own templates beside an adapter too, and those change nothing.
        # They are noted here, before the model's format replaces any.
        self._unchanged_defaults = {
            None,
            default_template(family.hf_processor.chat_template),
            default_template(family.tokenizer.chat_template),
            template_override,
        }
        tool_use = named_template(family.tokenizer.chat_template, "tool_use")
        self._unchanged_tool_uses = {None, tool_use}
        self.base = _model_format(family, tokenizer, folder, template_override)

    def read_for_adapter(self, name: str, folder: Path) -> ChatFormat:
        """Return the format of the adapter in this folder, or raise `StartupError`."""
        source = f"lora_modules: {name!r}"
        templates = _Templates(
            default=find_template(folder, bool(self.base.family.placeholders), source),
            tool_use=find_tool_template(folder, source),
        )
        has_same_default = templates.default in self._unchanged_defaults
        if has_same_default and templates.tool_use in self._unchanged_tool_uses:
            templates = _Templates()
        elif self._has_override:
            log.warning("The chat_template setting replaces the template of the adapter %r", name)
            templates = _Templates()
        return _adapter_format(self.base, self._tokenizer, folder, templates, source)


def _model_format(
    family: Family, tokenizer: Tokenizer, folder: Path, template_override: str | None
) -> ChatFormat:
    """Give the family's processor its template, and return the model's own format."""
    takes_parts = bool(family.placeholders)
    if template_override is None:
        use_published_template(family.hf_processor, folder, takes_parts)
        marks = find_marks(family.hf_processor.chat_template, family.tokenizer.chat_template)
    else:
        use_template(family.hf_processor, template_override, takes_parts, "chat_template")
        marks = find_marks(template_override)
    end_tokens = {*generation.end_tokens(folder, family.config), family.tokenizer.eos_token_id}
    return _make_format(family, tokenizer, marks, end_tokens)


def _adapter_format(
    base: ChatFormat, tokenizer: Tokenizer, folder: Path, templates: _Templates, source: str
) -> ChatFormat:
    """Return the model's format, with the templates and the end tokens saved beside an adapter."""
    eos_text = read_json(folder / "tokenizer_config.json").get("eos_token")
    if isinstance(eos_text, dict):
        eos_text = eos_text.get("content")
    _refuse_new_tokens(tokenizer, folder, templates, eos_text, source)
    stated_ids = read_json(folder / generation.FILE).get("eos_token_id")
    end_tokens = {*base.eos_token_ids, tokenizer.added_token_id(eos_text or "")}
    end_tokens |= generation.token_set(stated_ids, source)
    if templates == _Templates():
        chat_format = _make_format(base.family, tokenizer, base.marks, end_tokens)
        return base if chat_format.eos_token_ids == base.eos_token_ids else chat_format
    family, marks = _with_templates(base.family, templates, source)
    return _make_format(family, tokenizer, marks, end_tokens)


def _refuse_new_tokens(
    tokenizer: Tokenizer, folder: Path, templates: _Templates, eos_text: str | None, source: str
) -> None:
    """Refuse an adapter whose templates or end token need a token that the model lacks."""
    template_texts = [templates.default or "", templates.tool_use or ""]
    for added_token in read_json(folder / "tokenizer.json").get("added_tokens", ()):
        text = added_token["content"]
        is_used = text == eos_text or any(text in template for template in template_texts)
        if is_used and tokenizer.added_token_id(text) != added_token["id"]:
            raise StartupError(
                f"{source} uses the token {text!r}, which its tokenizer adds to the model's; "
                "merge it into the model, and serve that"
            )


def _with_templates(family: Family, templates: _Templates, source: str) -> tuple[Family, Marks]:
    """Return a copy of the family that renders an adapter's templates, and their marks."""
    takes_parts = bool(family.placeholders)
    processor = copy(family.hf_processor)
    default = templates.default or default_template(processor.chat_template) or templates.tool_use
    assert default is not None
    use_template(processor, default, takes_parts, f"{source} has a chat template")
    marks = find_marks(default)

    if templates.tool_use is not None:
        # A processor renders only its default template, so its tokenizer gets the two. As for the
        # model itself, that renders a chat with tools if the default has no format for calls.
        hf_tokenizer = processor
        if takes_parts:
            hf_tokenizer = copy(family.tokenizer)
            processor.tokenizer = hf_tokenizer
        tool_source = f"{source} has a tool_use template"
        use_tool_template(hf_tokenizer, default, templates.tool_use, tool_source)
        marks = find_marks(processor.chat_template, hf_tokenizer.chat_template)
    return msgspec.structs.replace(family, hf_processor=processor), marks


def _make_format(
    family: Family, tokenizer: Tokenizer, marks: Marks, end_tokens: set[int | None]
) -> ChatFormat:
    """Return a format with those of the marks and end tokens that the model can write."""
    vocab_size = family.config.get_text_config().vocab_size
    eos_token_ids = [token for token in end_tokens if token is not None and 0 <= token < vocab_size]
    marks = _without_unknown_tokens(marks, tokenizer, vocab_size)
    return ChatFormat(family, marks, tuple(sorted(eos_token_ids)))


def _without_unknown_tokens(marks: Marks, tokenizer: Tokenizer, vocab_size: int) -> Marks:
    """Drop the marks that the model cannot write, as their tokens have no embedding."""

    def can_write(*texts: str) -> bool:
        return all(token < vocab_size for text in texts for token in tokenizer.encode(text))

    if marks.thought and not can_write(*msgspec.structs.astuple(marks.thought)):
        marks = msgspec.structs.replace(marks, thought=None)
    if marks.calls and not can_write(*marks.calls.tokens):
        marks = msgspec.structs.replace(marks, calls=None)
    return marks
