"""Turns the other ways to write a flag into the one that the parser knows.

It runs on the main thread.
"""

import json
import re
from collections.abc import Container, Iterable
from typing import Any

_FLAG = re.compile(
    r"(?P<flag>--?[A-Za-z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?P<plus>\+?)(?:=(?P<value>.*))?", re.DOTALL
)


class UsageError(Exception):
    """Reports a wrong command line. Any value on it may be a key, so the message shows none."""


def flag_of(name: str) -> str:
    """Return `--max-model-len` for `max_model_len`."""
    return "--" + name.replace("_", "-")


def name_of(flag: str) -> str:
    """Return `max_model_len` for `--max-model-len`."""
    return flag.removeprefix("--").replace("-", "_")


def variable_of(name: str) -> str:
    """Return `FOVEAL_MAX_MODEL_LEN` for `max_model_len`."""
    return f"FOVEAL_{name.upper()}"


def respell(words: Iterable[str], known_flags: Container[str]) -> list[str]:
    """Return the words with each flag spelt as the parser knows it.

        --a_b             becomes    --a-b
        --disable-a       becomes    --no-enable-a, if only --enable-a is known
        --a.key value     becomes    --a={"key": "value"}
        --a.key+ x,y      becomes    --a={"key": ["x", "y"]}

    Words after `--` stay as they are.
    """
    respelt: list[str] = []
    mappings_by_flag: dict[str, dict[str, Any]] = {}
    whole_flags = set()
    remaining_words = iter(words)
    for word in remaining_words:
        if word == "--":
            respelt += [word, *remaining_words]
            break
        match = _FLAG.fullmatch(word)
        if match is None:
            respelt.append(word)
            continue
        flag = _canonical_flag(match["flag"], known_flags)
        if not match["keys"]:
            whole_flags.add(flag)
            respelt.append(flag + word[match.end("flag") :])
            continue

        text: str | None = match["value"]
        if text is None:
            text = next(remaining_words, None)
        if text is None:
            raise UsageError(f"{flag}{match['keys']} needs a value")
        value = text.split(",") if match["plus"] else _json_or_text(text)
        mapping = mappings_by_flag.setdefault(flag, {})
        _set_nested(mapping, match["keys"].removeprefix(".").split("."), value)
        # The parser keeps a flag's last value, which has all of the keys.
        respelt.append(f"{flag}={json.dumps(mapping)}")

    given_both_ways = whole_flags & mappings_by_flag.keys()
    if given_both_ways:
        raise UsageError(f"give {min(given_both_ways)} either whole or by its keys, not both")
    return respelt


def _canonical_flag(flag: str, known_flags: Container[str]) -> str:
    """Return a long flag with dashes, and as the negation of its opposite if only that is known."""
    if not flag.startswith("--"):
        return flag
    flag = flag.replace("_", "-")
    if flag in known_flags:
        return flag
    for prefix, opposite_prefix in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        opposite = flag.replace(prefix, opposite_prefix, 1)
        if opposite in known_flags:
            return "--no-" + opposite.removeprefix("--")
    return flag


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _set_nested(mapping: dict[str, Any], keys: list[str], value: object) -> None:
    """Set the value under this path of keys. A list extends a list that is already there."""
    *parent_keys, last_key = keys
    for key in parent_keys:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    old_value = mapping.get(last_key)
    if isinstance(old_value, list) and isinstance(value, list):
        value = old_value + value
    mapping[last_key] = value
