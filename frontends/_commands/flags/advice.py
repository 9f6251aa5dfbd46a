"""Rewords the engine's errors for a command, whose user has flags and no keywords or JSON fields.

It runs on whichever thread reports the error.
"""

import logging
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager

from engine import InvalidRequestError, Settings, StartupError
from frontends._commands.flags.spelling import flag_of, variable_of

_REQUEST_FIELDS = ("max_tokens", "temperature", "pages")  # A command may have a flag for these.
# What follows the name of one of these is about its keys, which may be named like settings.
_MAPPING_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "override_generation_config")
# Each row has a flag, a phrase of the engine's, and that phrase for a command with the flag.
_PHRASES = (
    ("--pages", "; choose fewer with `pages`", "; choose fewer with --pages"),
    ("--pages", "pages asks for", "--pages asks for"),
    ("--detail", ', or send "detail": "low"', ", or use --detail low"),
)
_QUOTE_OR_NAME = re.compile(
    r"""
    (?<!\w)'[^']*' | "[^"]*"        # Quoted text is the user's own, so it is skipped whole.
    | (?<![\w/.-])                  # So is a word that ends a path or a file's name,
      (?P<name>[a-z_]+)
      (?P<equals>=)?
      (?(equals)|(?![\w/-]|\.\w))   # or that starts one.
    """,
    re.VERBOSE,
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
        return _reword_message(text, flags)
    if subject == "messages":  # The command wrote the messages, so the user knows of none.
        return _reword_message(message, flags)
    if not subject.startswith(_MAPPING_SETTINGS):
        message = _reword_message(message, flags)
    return f"{_reword_subject(subject, flags)}: {message}"


def _reword_subject(subject: str, flags: Container[str]) -> str:
    """Reword what an error names before its colon, if that is a setting or has a flag."""
    name, dot, keys = subject.partition(".")
    is_file_name = bool(dot) and name not in _MAPPING_SETTINGS
    if name == "model" or is_file_name:  # The model is also a plain word, and needs no flag.
        return subject
    may_have_flag = name in _REQUEST_FIELDS or name.startswith("ssl_")
    if name in Settings.descriptions() or (may_have_flag and flag_of(name) in flags):
        return _flag_or_variable(name, flags) + dot + keys
    return subject


def _reword_message(message: str, flags: Container[str]) -> str:
    """Reword the engine's known phrases, and the name of each setting within the message."""
    settings = Settings.descriptions()

    def reword_name(match: re.Match[str]) -> str:
        name = match["name"]
        has_value = match["equals"] is not None
        if name == "max_tokens" and flag_of(name) in flags:
            return flag_of(name)
        if name not in settings:
            return match[0]
        if "_" not in name and not has_value:  # A name such as `device` is also a plain word.
            return match[0]
        spelling = _flag_or_variable(name, flags)
        if not has_value:
            return spelling
        return f"{spelling} " if spelling in flags else f"{spelling}="

    for flag, engine_phrase, command_phrase in _PHRASES:
        if flag in flags:
            message = message.replace(engine_phrase, command_phrase)
    return _QUOTE_OR_NAME.sub(reword_name, message)


def _flag_or_variable(name: str, flags: Container[str]) -> str:
    flag = flag_of(name)
    return flag if flag in flags else variable_of(name)


@contextmanager
def advising_in_log(flags: Container[str]) -> Iterator[None]:
    """Reword a `StartupError` in the log meanwhile, as a server logs it and does not raise it."""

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
