"""Finds chat templates at start-up in the files that models publish, and puts them to use."""

import json
import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.files import read_json

# These files are in the order in which `transformers` prefers them, for a processor or a tokenizer.
_PROCESSOR_FILES = (
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer_config.json",
)
_TOKENIZER_FILES = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "chat_template.json",
    "processor_config.json",
)


def template_from_settings(settings: Settings, has_processor: bool) -> str | None:
    """Return the template that the `chat_template` setting holds, or names the place of."""
    setting = settings.chat_template
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    if path.is_dir():
        template = find_template(path, has_processor, "chat_template")
    else:
        template = _read_template(path, "chat_template")
    if template is None:
        raise StartupError(
            f"chat_template: {setting!r} has no template; leave it out to use the checkpoint's own"
        )
    return template


def find_template(folder: Path, has_processor: bool, source: str) -> str | None:
    """Return the default template among a folder's files. `source` starts an error's message."""
    names = _PROCESSOR_FILES if has_processor else _TOKENIZER_FILES
    for name in names:
        if not (folder / name).is_file():
            continue
        template = _read_template(folder / name, source)
        if template:
            return template
    return None


def find_tool_template(folder: Path, source: str) -> str | None:
    """Return the folder's template named "tool_use", which a tokenizer uses for chats with tools.

    As in `transformers`, Jinja files replace all the templates in tokenizer_config.json.
    """
    path = folder / "additional_chat_templates" / "tool_use.jinja"
    if path.is_file():
        return _read_template(path, source)
    if (folder / "chat_template.jinja").is_file():
        return None
    templates = read_json(folder / "tokenizer_config.json").get("chat_template")
    return named_template(templates, "tool_use")


def _read_template(path: Path, source: str) -> str | None:
    """Return the text of a Jinja file, or the `chat_template` of a JSON file if it has one."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "not UTF-8")
        raise StartupError(
            f"{source}: cannot read {str(path)!r} ({cause}); "
            "leave it out to use the checkpoint's own"
        ) from None
    try:
        content = json.loads(text)
    except ValueError as error:
        if path.suffix == ".json" and text.lstrip().startswith(('{"', "{\n", "{ ")):
            raise StartupError(f"{source}: {path} is not valid JSON ({error})") from None
        return text
    if not isinstance(content, dict):
        return None
    return default_template(content.get("chat_template"))


def default_template(templates: object) -> str | None:
    """Return the template named "default" if there are several, in a list or a dict."""
    if isinstance(templates, str):
        return templates
    return named_template(templates, "default")


def named_template(templates: object, name: str) -> str | None:
    """Return the template of that name from a list or a dict of templates, if it is there."""
    if isinstance(templates, list):
        entries = [entry for entry in templates if isinstance(entry, dict)]
        templates = {str(entry.get("name")): entry.get("template") for entry in entries}
    if not isinstance(templates, dict):
        return None
    template = templates.get(name)
    return template if isinstance(template, str) else None


def use_template(processor: Any, template: str, takes_parts: bool, source: str) -> None:
    """Make this the processor's template, or raise if it would not show a message."""
    processor.chat_template = template
    # Unless it is named in the call, SmolVLM's processor swaps in another for a video.
    apply = type(processor).apply_chat_template
    processor.apply_chat_template = partial(apply, processor, chat_template=template)
    if not takes_parts and pair_template(processor):
        return  # A reranker's template has roles of its own.
    content = [{"type": "text", "text": "Hi"}] if takes_parts else "Hi"
    try:
        text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except TemplateSyntaxError as error:
        raise StartupError(f"{source}: line {error.lineno}: {error.message}") from None
    except TemplateError:  # It may ask for more than one message.
        return
    except TypeError:  # Adding a list to a string raises this.
        text = ""
    prints_parts_raw = "'Hi'" in text
    if "Hi" not in text or prints_parts_raw:
        advice = ", by looping over the parts of its content" if takes_parts else ""
        raise StartupError(f"{source}: it must write the text of a message{advice}")


def use_tool_template(tokenizer: Any, default: str, tool_template: str, source: str) -> None:
    """Have the tokenizer choose between the two templates, by whether a chat has tools."""
    try:
        render_jinja_template([[]], chat_template=tool_template, tools=[])
    except TemplateSyntaxError as error:
        raise StartupError(f"{source}: line {error.lineno}: {error.message}") from None
    except Exception:  # A valid template may raise anything for an empty chat.
        pass
    tokenizer.chat_template = {"default": default, "tool_use": tool_template}
    vars(tokenizer).pop("apply_chat_template", None)  # `use_template` binds it to one template.


def use_published_template(processor: Any, folder: Path, takes_parts: bool) -> None:
    """Give the processor the checkpoint's template, if that is in a file that it does not read."""
    if takes_parts and isinstance(processor.chat_template, dict):
        # A processor renders no other, so the others must not count when marks are looked for.
        processor.chat_template = default_template(processor.chat_template)
    if processor.chat_template:
        return
    template = find_template(folder, takes_parts, "model")
    if template is None:
        return
    try:
        use_template(processor, template, takes_parts, "The checkpoint's chat template is not used")
    except StartupError as error:  # Raw prompts need no template.
        logging.getLogger("foveal").warning("%s", error)
        processor.chat_template = None
        del processor.apply_chat_template


def pair_template(tokenizer: Any) -> str | None:
    """Return the tokenizer's template if it is a reranker's, for the roles query and document."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("reranker") or template.get("default")
    roles = ("query", "document")
    if not template or not all(re.search(f"['\"]{role}['\"]", template) for role in roles):
        return None
    chat = [{"role": role, "content": f"<a {role}>"} for role in roles]
    with suppress(TemplateError, TypeError):
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        if all(message["content"] in text for message in chat):
            return str(template)
    return None
