"""Reads the YAML file of flags that `--config` names. It runs on the main thread."""

import json
from pathlib import Path
from typing import Any

import yaml

from frontends._commands.flags.spelling import UsageError


class _VerbatimLoader(yaml.SafeLoader):
    """Keeps scalars as they were typed. YAML would read a key of 0123 as 83, and 1_0 as 10."""


for _tag in ("bool", "int", "float", "timestamp"):
    _VerbatimLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_config(path: Path) -> tuple[list[str], dict[str, list[str]]]:
    """Return the file as the words of a command line, and apart from those, its lists by flag."""
    values, verbatim_values = _load(path)
    words = []
    lists_by_flag = {}
    for name, value in values.items():
        flag = f"--{name}"
        dashed_flag = flag.replace("_", "-")
        verbatim = verbatim_values.get(name, str(value))
        if isinstance(value, bool):
            words.append(flag if value else _negated(flag))
        elif isinstance(value, list):
            lists_by_flag[dashed_flag] = verbatim
        elif isinstance(value, dict):
            words.append(f"{flag}={json.dumps(value, default=str)}")
        elif value is not None:
            words.append(f"{flag}={verbatim}")
        elif dashed_flag == "--api-key":  # Skipping it would leave the server open.
            raise UsageError(f"--config: {path} has no value for {name}")
    return words, lists_by_flag


def _load(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the file's mapping twice: with YAML's types, and with its scalars as typed."""
    try:
        data = path.expanduser().read_bytes()
        values = yaml.safe_load(data) or {}
        verbatim_values = yaml.load(data, _VerbatimLoader) or {}
    except OSError as error:
        raise UsageError(f"--config: cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        # The error's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        location = f", at line {mark.line + 1}" if mark else ""
        raise UsageError(f"--config: {path} is not valid YAML{location}") from None
    if not isinstance(values, dict):
        raise UsageError(f"--config: {path} must have a line `flag: value` for each flag")
    return values, verbatim_values


def _negated(flag: str) -> str:
    """Return `--no-a` for `--a`, and the other way round."""
    if flag.startswith(("--no-", "--no_")):
        return "--" + flag[len("--no-") :]
    return "--no-" + flag.removeprefix("--")
