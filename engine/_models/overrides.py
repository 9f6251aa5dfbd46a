"""What the settings put in place of a checkpoint's sampling defaults and chat template."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from engine._api.errors import InvalidRequestError, StartupError
from engine._api.params import SamplingParams
from engine._api.settings import Settings
from engine._models.files import read_json

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CAP = "max_new_tokens"

log = logging.getLogger("foveal")


def given_sampling(settings: Settings) -> dict[str, Any]:
    """The defaults that the settings give, checked, and named as in `SamplingParams`."""
    given, source = settings.override_generation_config, "override_generation_config"
    if unknown := given.keys() - {*_SAMPLING, _CAP}:
        raise StartupError(
            f"{source}: it takes {', '.join(_SAMPLING)} and {_CAP}; "
            f"send {min(unknown)!r} with each request"
        )
    if settings.generation_config not in ("auto", "vllm"):
        path = Path(settings.generation_config).expanduser() / "generation_config.json"
        if not path.is_file():
            raise StartupError(
                f"generation_config: there is no {path}; give auto, vllm or a folder"
            )
        given, source = read_json(path) | given, source if given else "generation_config"
    values = {key: given[key] for key in _SAMPLING if key in given}
    values |= {"max_tokens": given[_CAP]} if _CAP in given else {}
    try:
        SamplingParams(**values)
    except InvalidRequestError as error:
        raise StartupError(f"{source}: {str(error).replace('max_tokens', _CAP)}") from None
    return values


def sampling_defaults(
    settings: Settings, checkpoints: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Logs them, as they change what a request's own fields do."""
    own = {key: checkpoints.get(key) for key in _SAMPLING if settings.generation_config == "auto"}
    defaults = {key: value for key, value in {**own, **given}.items() if value is not None}
    if not settings.encode_only:
        listed = ", ".join(f"{key}={value}" for key, value in defaults.items())
        log.info("Sampling defaults: %s", listed or "none, so temperature is 1")
        if defaults.get("top_k") == 1:
            log.info(
                "With top_k=1, temperature does nothing. Send top_k with it, or start with "
                "--generation-config vllm"
            )
    return defaults


def given_template(settings: Settings) -> str | None:
    given = settings.chat_template
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(os.path.expanduser(given)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"chat_template: cannot read {given!r} ({getattr(error, 'strerror', 'not UTF-8')}); "
            "leave it out to use the checkpoint's own"
        ) from None


def use_template(processor: Any, template: str, takes_parts: bool) -> None:
    processor.chat_template = template
    # Unless it is named in the call, SmolVLM's processor swaps in another for a video.
    processor.apply_chat_template = partial(processor.apply_chat_template, chat_template=template)
    content = [{"type": "text", "text": "Hi"}] if takes_parts else "Hi"
    try:
        text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template: line {error.lineno}: {error.message}") from None
    except TemplateError:  # it may ask for more than one message
        return
    except TypeError:  # as from adding a list to a string
        text = ""
    if "Hi" not in text or "'Hi'" in text:
        how = ", by looping over the parts of its content" if takes_parts else ""
        raise StartupError(f"chat_template: it must write the text of a message{how}")
