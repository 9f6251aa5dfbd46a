"""Accepts the flags of `vllm serve` that are not Foveal's own, and gives each its verdict.

The verdicts are listed in `vllm_table`. This runs on the main thread.
"""

import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from frontends._commands.flags.model import model_argument
from frontends._commands.flags.spelling import UsageError, name_of
from frontends._commands.flags.vllm_table import TABLE, VllmFlagGroup

_LogLine = tuple[int, str]  # It has a level and a message.


class _Flag(NamedTuple):
    """Is one flag of the table."""

    group: VllmFlagGroup
    names: list[str]  # The first is the long name.
    takes_one_value: bool
    takes_several_values: bool


def _all_flags() -> Iterator[_Flag]:
    for group in TABLE:
        for word in group.flags.split():
            yield _Flag(
                group,
                names=word.rstrip("=+").split("|"),
                takes_one_value=word.endswith("="),
                takes_several_values=word.endswith("+"),
            )


def refused_flags() -> set[str]:
    """Return the flags that are refused, at least with some value."""
    names = set()
    for flag in _all_flags():
        if flag.group.verdict == "refused":
            names.update(flag.names)
    return names


def add_flags(command: ArgumentParser) -> None:
    """Make the command accept each flag of the table, without showing it in the help."""
    for flag in _all_flags():
        if flag.takes_one_value:
            command.add_argument(*flag.names, help=SUPPRESS)
        elif flag.takes_several_values:
            command.add_argument(*flag.names, help=SUPPRESS, nargs="+")
        else:
            command.add_argument(*flag.names, help=SUPPRESS, action=BooleanOptionalAction)


def verdicts(arguments: Namespace) -> list[_LogLine]:
    """Return a line of the log for each flag that was given, or raise if any is refused."""
    lines = []
    refusals = []
    for flag in _all_flags():
        group = flag.group
        name = flag.names[0]
        value = getattr(arguments, name_of(name))
        if value is None:
            continue
        is_models_own_tokenizer = name == "--tokenizer" and value == model_argument(arguments)
        if group.neutral(value) or is_models_own_tokenizer:
            lines.append((logging.INFO, f"{name} is not needed: Foveal runs that way already"))
        elif group.tolerated(value):
            lines.append((logging.WARNING, f"{name} is ignored: {group.tolerated_reason}"))
        elif group.verdict == "refused":
            refusals.append(f"{name} is refused: {group.reason}")
        else:
            level = logging.WARNING if group.verdict == "ignored" else logging.INFO
            lines.append((level, f"{name} is {group.verdict}: {group.reason}"))
    if refusals:
        raise UsageError("\n".join(refusals))
    return lines


def speculative_tokens(arguments: Namespace) -> object:
    """Return `num_speculative_tokens` from its own flag, or else from `--speculative-config`."""
    try:
        config = msgspec.json.decode(arguments.speculative_config or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        raise UsageError("--speculative-config must be a JSON object") from None
    if arguments.num_speculative_tokens is not None:
        return arguments.num_speculative_tokens
    return config.get("num_speculative_tokens")


def unused_variables(names: Iterable[str]) -> list[_LogLine]:
    """Return a line of the log that names vLLM's environment variables, if any has no effect."""
    unused = sorted(name for name in names if name.startswith("VLLM_") and name != "VLLM_API_KEY")
    if not unused:
        return []
    return [(logging.INFO, f"These variables have no effect: {', '.join(unused)}")]
