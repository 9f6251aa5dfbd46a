"""Turns the other ways to write a flag into the one that the parser knows."""

import json
import re
from collections.abc import Container, Iterable
from typing import Any

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(\+?)(?:=(.*))?", re.DOTALL)


class UsageError(Exception):
    """A wrong command line. Any value on it may be a key, so the message shows none."""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def respell(words: Iterable[str], known: Container[str]) -> list[str]:
    """Takes `--a_b`, `--a.key value`, `--a.key+ x,y`, and `--disable-a` for `--no-enable-a`."""
    spelt: list[str] = []
    mappings: dict[str, dict[str, Any]] = {}
    whole = set()
    rest = iter(words)
    for word in rest:
        if word == "--":
            spelt += [word, *rest]
        elif not (found := _FLAG.fullmatch(word)):
            spelt.append(word)
        elif not found[2]:
            whole.add(flag := _plain(found[1], known))
            spelt.append(flag + word[found.end(1) :])
        else:
            flag = _plain(found[1], known)
            if (text := next(rest, None) if found[4] is None else found[4]) is None:
                raise UsageError(f"{flag}{found[2]} needs a value")
            value = text.split(",") if found[3] else _json_or_text(text)
            _put(mappings.setdefault(flag, {}), found[2][1:].split("."), value)
            spelt.append(f"{flag}={json.dumps(mappings[flag])}")  # the last one has them all
    if both := whole & mappings.keys():
        raise UsageError(f"give {min(both)} either whole or by its keys, not both")
    return spelt


def _plain(flag: str, known: Container[str]) -> str:
    if not flag.startswith("--"):
        return flag
    flag = flag.replace("_", "-")
    for one, other in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        opposite = flag.replace(one, other, 1)
        if flag not in known and opposite in known:
            return f"--no-{opposite[2:]}"
    return flag


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _put(mapping: dict[str, Any], keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    if isinstance(before := mapping.get(keys[-1]), list) and isinstance(value, list):
        value = before + value
    mapping[keys[-1]] = value
