"""Tells the model from the values around it, so that an API key is never loaded, logged or sent.

It runs on the main thread. In `serve --api-key KEY org/model`, argparse hands both words to
`--api-key`, which takes several values. The actions here take the model back out.
"""

import os
import re
from argparse import Action, ArgumentParser, Namespace
from typing import Any

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def model_argument(arguments: Namespace) -> str | None:
    """Return the model that the command line names, or else that of `--config`."""
    for name in ("MODEL", "model", "config_model"):
        model: str | None = getattr(arguments, name, None)
        if model is not None:
            return model
    return None


class ModelAction(Action):
    """Stores the model, and refuses a second one that differs."""

    def __call__(
        self, parser: ArgumentParser, arguments: Namespace, word: Any, _flag: Any = None
    ) -> None:
        if word is not None:
            _set_model(parser, arguments, self.dest, word)


class SeveralValuesAction(Action):
    """Takes several values once the model has been given. Until then, the second is the model."""

    def __call__(
        self, parser: ArgumentParser, arguments: Namespace, words: Any, _flag: Any = None
    ) -> None:
        flag = self.option_strings[0]
        is_secret = self.dest == "api_key"
        if len(words) > 1 and model_argument(arguments) is None:
            if len(words) > 2 or (is_secret and not _could_be_model(words[1])):
                parser.error(f"to give {flag} several values, name the model before it")
            model = words.pop()
            _set_model(parser, arguments, "MODEL", model)
        elif is_secret and any(_could_be_model(word) for word in words[1:]):
            parser.error(
                f"the model is given twice, or a value of {flag} looks like one; "
                "such a key must come first, or be listed in --config"
            )
        setattr(arguments, self.dest, words if len(words) > 1 else words[0])


def _set_model(parser: ArgumentParser, arguments: Namespace, name: str, model: str) -> None:
    earlier_models = (getattr(arguments, "MODEL", None), arguments.model)
    if any(earlier not in (None, model) for earlier in earlier_models):
        parser.error("the model is given twice; name it once, before any flag with several values")
    setattr(arguments, name, model)


def _could_be_model(word: str) -> bool:
    return bool(_HUB_NAME.fullmatch(word)) or os.path.isdir(os.path.expanduser(word))
