"""Parses the words of a command line, and any `--config` file. It runs on the main thread.

Its errors quote no value, because any value may be an API key.
"""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from engine import Settings
from frontends._commands.flags.config_file import read_config
from frontends._commands.flags.spelling import UsageError, flag_of, name_of, respell
from frontends._commands.flags.vllm import refused_flags

# These are among the known flags only because every argument's name is spelt as a flag.
_POSITIONALS = {"--MODEL", "--FILE", "--words"}


def parse_words(command: ArgumentParser, words: list[str], names: Collection[str]) -> Namespace:
    """Return the command's arguments. `names` are those that it has, with underscores."""
    known_flags = {flag_of(name) for name in names}
    words = respell(words, known_flags)
    if "config" in names:
        for path in _config_paths(command, words):
            _set_defaults_from_config(command, path, known_flags)
    arguments, unparsed = command.parse_known_args(words)
    if "words" in arguments and not _flags_among(unparsed):
        arguments.words += unparsed  # argparse takes only the positionals before the first flag.
    elif unparsed:
        raise _unrecognized_error(unparsed, words, known_flags)
    return arguments


def _config_paths(command: ArgumentParser, words: list[str]) -> list[Path]:
    """Return the value of each `--config`, without parsing any other flag."""
    finder = ArgumentParser(command.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path, action="append", default=[])
    arguments, _ = finder.parse_known_args(words)
    return list(arguments.config)


def _set_defaults_from_config(command: ArgumentParser, path: Path, known_flags: set[str]) -> None:
    """Make the file's flags the command's defaults, so that the command line overrides them."""
    words, lists_by_flag = read_config(path)
    setting_flags = {flag_of(name) for name in Settings.descriptions()}
    # A setting's list bypasses the parser, which could take one of its values for the model.
    setting_lists = {}
    for flag, items in lists_by_flag.items():
        if flag in setting_flags:
            setting_lists[name_of(flag)] = items
        else:
            words += [flag, *map(str, items)]

    arguments, unparsed = command.parse_known_args(respell(words, known_flags))
    if unparsed or arguments.MODEL:
        raise UsageError(f"--config: {_unrecognized_error(unparsed, [], known_flags)}")
    defaults = vars(arguments) | setting_lists
    nested_config = defaults.pop("config")
    if nested_config:
        raise UsageError("--config: a file cannot name another")
    # The file's model is kept apart, so that one on the command line does not count as a second.
    model = defaults.pop("model")
    if model is not None:
        defaults["config_model"] = model
    command.set_defaults(**defaults)


def _unrecognized_error(unparsed: list[str], words: list[str], known_flags: set[str]) -> UsageError:
    """Return an error that names the first unknown flag, and the known one that is nearest."""
    unknown_flags = _flags_among(unparsed)
    if not unknown_flags:
        return UsageError("unrecognized arguments: a word belongs to no flag, or repeats the model")
    word = unknown_flags[0]
    flag = re.split(r"[=\s]", word)[0]

    # A key may have lost the space before it, or start with a dash.
    if flag.startswith("--api-key") and flag not in ("--api-key", "--api-keys"):
        return UsageError("unrecognized arguments: a word that starts with --api-key")
    culprit = flag
    if _previous_flag(words, word) == "--api-key":
        culprit = "the flag that follows the API key"

    message = f"unrecognized arguments: {culprit}"
    usable_flags = known_flags - _POSITIONALS - refused_flags()
    suggestions = get_close_matches(flag, usable_flags, n=1, cutoff=0.75)
    if suggestions:
        message += f". Did you mean {suggestions[0]}?"
    return UsageError(message)


def _previous_flag(words: list[str], word: str) -> str | None:
    """Return the last flag that comes before this word, if the word is there and has one."""
    if word not in words:
        return None
    earlier_flags = _flags_among(words[: words.index(word)])
    return earlier_flags[-1] if earlier_flags else None


def _flags_among(words: list[str]) -> list[str]:
    return [word for word in words if word.startswith("-")]
