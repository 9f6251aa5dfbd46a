"""From the words of a command line to its arguments, with errors that quote no value."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from engine import Settings
from frontends._commands.flags.config_file import read_config
from frontends._commands.flags.spelling import UsageError, flag_of, respell
from frontends._commands.flags.vllm import refused_flags


def read_words(command: ArgumentParser, words: list[str], names: Collection[str]) -> Namespace:
    """`names` are those of the command's flags, with underscores."""
    known = set(map(flag_of, names))
    words = respell(words, known)
    if "config" in names:
        finder = ArgumentParser(command.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", type=Path, action="append", default=[])
        for path in finder.parse_known_args(words)[0].config:
            _take_defaults(command, path, known)
    arguments, rest = command.parse_known_args(words)
    if "words" in arguments and not any(word.startswith("-") for word in rest):
        arguments.words += rest  # argparse takes only those before the first flag
    elif rest:
        raise _unrecognized(rest, words, known)
    return arguments


def _take_defaults(command: ArgumentParser, path: Path, known: set[str]) -> None:
    words, lists = read_config(path)
    for flag in lists.keys() - set(map(flag_of, Settings.descriptions())):
        words += [flag, *map(str, lists.pop(flag))]
    arguments, rest = command.parse_known_args(respell(words, known))
    if rest or arguments.MODEL:
        raise UsageError(f"--config: {_unrecognized(rest, [], known)}")
    values = vars(arguments) | {flag[2:].replace("-", "_"): each for flag, each in lists.items()}
    if values.pop("config"):
        raise UsageError("--config: a file cannot name another")
    if (model := values.pop("model")) is not None:  # apart, as the command line's may replace it
        values["config_model"] = model
    command.set_defaults(**values)


def _unrecognized(rest: list[str], words: list[str], known: set[str]) -> UsageError:
    word = next((word for word in rest if word.startswith("-")), None)
    if word is None:
        return UsageError("unrecognized arguments: a word belongs to no flag, or repeats the model")
    flags_before = [w for w in words[: words.index(word)] if w[:1] == "-"] if word in words else []
    flag = re.split(r"[=\s]", word)[0]
    usable = known - {"--MODEL", "--FILE", "--words"} - refused_flags()
    close = get_close_matches(flag, usable, n=1, cutoff=0.75)
    # A key may start with a dash, or have lost the space before it.
    if flag.startswith("--api-key") and flag not in ("--api-key", "--api-keys"):
        flag, close = "a word that starts with --api-key", []
    elif flags_before[-1:] == ["--api-key"]:
        flag = "the flag that follows the API key"
    hint = f". Did you mean {close[0]}?" if close else ""
    return UsageError(f"unrecognized arguments: {flag}{hint}")
