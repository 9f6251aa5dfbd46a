"""Tells the model from the values around it, so that a key is never loaded, logged or sent."""

import os
import re
from argparse import Action, ArgumentParser, Namespace
from typing import Any


def given_model(arguments: Namespace) -> str | None:
    """The command line's, or else that of `--config`."""
    names = (getattr(arguments, name, None) for name in ("MODEL", "model", "config_model"))
    return next((name for name in names if name is not None), None)


class Model(Action):
    def __call__(self, parser: ArgumentParser, into: Namespace, word: Any, _: Any = None) -> None:
        if word is not None:
            _set_model(parser, into, self.dest, word)


class Several(Action):
    """Takes several values once the model has been given. Until then, the second is the model."""

    def __call__(self, parser: ArgumentParser, into: Namespace, words: Any, _: Any = None) -> None:
        flag, secret = self.option_strings[0], self.dest == "api_key"
        if len(words) > 1 and given_model(into) is None:
            if len(words) > 2 or (secret and not _could_be_model(words[1])):
                parser.error(f"to give {flag} several values, name the model before it")
            _set_model(parser, into, "MODEL", words.pop())
        elif secret and any(map(_could_be_model, words[1:])):
            parser.error(
                f"the model is given twice, or a value of {flag} looks like one; "
                "such a key must come first, or be listed in --config"
            )
        setattr(into, self.dest, words if len(words) > 1 else words[0])


def _set_model(parser: ArgumentParser, into: Namespace, name: str, word: str) -> None:
    if {getattr(into, "MODEL", None), into.model} - {None, word}:
        parser.error("the model is given twice; name it once, before any flag with several values")
    setattr(into, name, word)


def _could_be_model(word: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", word)) or os.path.isdir(os.path.expanduser(word))
