"""`--config`: flags in a YAML file."""

import json
from pathlib import Path

import yaml

from frontends._commands.flags.spelling import UsageError


class _AsTyped(yaml.SafeLoader):
    """YAML would read a key of 0123 as 83, and a revision of 1_0 as 10."""


for _kind in ("bool", "int", "float", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_config(path: Path) -> tuple[list[str], dict[str, list[str]]]:
    """The file as words of a command line, and apart from them, its lists by their flags."""
    try:
        data = path.expanduser().read_bytes()
        values, texts = yaml.safe_load(data) or {}, yaml.load(data, _AsTyped) or {}
    except OSError as error:
        raise UsageError(f"--config: cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:  # its message quotes the line
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark else ""
        raise UsageError(f"--config: {path} is not valid YAML{place}") from None
    if not isinstance(values, dict):
        raise UsageError(f"--config: {path} must have a line `flag: value` for each flag")
    words, lists = [], {}
    for name, value in values.items():
        flag, text = f"--{name}", texts.get(name, str(value))
        if isinstance(value, bool):
            off = f"--{name[3:]}" if flag.startswith(("--no-", "--no_")) else f"--no-{name}"
            words.append(flag if value else off)
        elif isinstance(value, list):
            lists[flag.replace("_", "-")] = text
        elif isinstance(value, dict):
            words.append(f"{flag}={json.dumps(value, default=str)}")
        elif value is not None:
            words.append(f"{flag}={text}")
        elif flag.replace("_", "-") == "--api-key":  # or the server would be left open
            raise UsageError(f"--config: {path} has no value for {name}")
    return words, lists
