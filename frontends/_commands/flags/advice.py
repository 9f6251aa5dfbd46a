"""Words the engine's errors for a command, whose user has flags and no keywords or JSON fields."""

import logging
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager

from engine import InvalidRequestError, Settings, StartupError
from frontends._commands.flags.spelling import flag_of

_REQUEST_FIELDS = ("max_tokens", "temperature", "pages")  # for which a command may have a flag
# What follows the name of one of these is about its keys, which may be named like settings.
_MAPPINGS = ("mm_processor_kwargs", "media_io_kwargs", "override_generation_config")
# A flag, and the engine's advice with it and without it.
_PHRASES = (
    ("--pages", "; choose fewer with `pages`", "; choose fewer with --pages"),
    ("--pages", "pages asks for", "--pages asks for"),
    ("--detail", ', or send "detail": "low"', ", or use --detail low"),
)
# Quoted text is the user's own, and so is a word within a path or a file's name.
_WORD = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<![\w/.-])(?P<name>[a-z_]+)(?P<equals>=)?(?(equals)|(?![\w/-]|\.\w))"""
)


def advice(error: object, flags: Container[str]) -> str:
    """Return the error's text, with each setting named as a command with these flags takes it.

    For example, "lower max_model_len" becomes "lower --max-model-len", and for a command that has
    no such flag, "lower FOVEAL_MAX_MODEL_LEN".
    """
    text = str(error)
    subject, colon, message = text.partition(": ")
    if isinstance(error, InvalidRequestError):
        has_subject = error.param is not None
    else:
        has_subject = bool(colon) and " " not in subject
    if not has_subject:
        return _reworded(text, flags)
    if subject == "messages":
        return _reworded(message, flags)
    if not subject.startswith(_MAPPINGS):
        message = _reworded(message, flags)
    return f"{_subject(subject, flags)}: {message}"


def _subject(subject: str, flags: Container[str]) -> str:
    name, dot, keys = subject.partition(".")
    if name == "model" or (dot and name not in _MAPPINGS):  # a word of its own, or a file
        return subject
    is_flag = name in _REQUEST_FIELDS or name.startswith("ssl_")
    if name in Settings.descriptions() or (is_flag and flag_of(name) in flags):
        return _spelt(name, flags) + dot + keys
    return subject


def _reworded(message: str, flags: Container[str]) -> str:
    settings = Settings.descriptions()

    def spell(found: re.Match[str]) -> str:
        name = found["name"]
        if name == "max_tokens" and flag_of(name) in flags:
            return flag_of(name)
        # A name such as `device` is also a plain word, unless it is given a value.
        if name not in settings or not ("_" in name or found["equals"]):
            return found[0]
        spelt = _spelt(name, flags)
        if not found["equals"]:
            return spelt
        return f"{spelt} " if spelt in flags else f"{spelt}="

    for flag, engines, commands in _PHRASES:
        if flag in flags:
            message = message.replace(engines, commands)
    return _WORD.sub(spell, message)


def _spelt(name: str, flags: Container[str]) -> str:
    return flag_of(name) if flag_of(name) in flags else f"FOVEAL_{name.upper()}"


@contextmanager
def advising_in_log(flags: Container[str]) -> Iterator[None]:
    """Reword a failure to start too, which a server logs and does not raise."""

    def reword(record: logging.LogRecord) -> bool:
        match record.args:
            case (StartupError() as error,):
                record.args = (advice(error, flags),)
        return True

    log = logging.getLogger("foveal")
    log.addFilter(reword)
    try:
        yield
    finally:
        log.removeFilter(reword)
