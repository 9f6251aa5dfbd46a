"""Derives a flag, with its help, from each of the engine's settings. It runs on the main thread."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import msgspec.inspect

from engine import Settings
from frontends._commands.flags.model import ModelAction, SeveralValuesAction
from frontends._commands.flags.spelling import flag_of

_TAKE_SEVERAL_VALUES = ("api_key", "served_model_name", "allowed_media_domains", "lora_modules")
_ALIASES = {
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp", "--tensor-parallel"],
    "num_speculative_tokens": ["--spec-tokens"],
    "log_level": ["--uvicorn-log-level"],
}


def add_setting_flags(
    command: ArgumentParser,
    names: Iterable[str],
    command_defaults: Mapping[str, Any],
    serving: bool,
) -> None:
    """Add a flag for each named setting.

    The defaults appear only in the help: a flag that is not given is None. Only when `serving` does
    a flag take several values, because for the other commands the next word may be a file.
    """
    group = command.add_argument_group("settings", "Each is also a variable, FOVEAL_<NAME>.")
    defaults = Settings(**command_defaults)
    descriptions = Settings.descriptions()
    types = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    for name in names:
        flags = [flag_of(name), *_ALIASES.get(name, [])]
        default = getattr(defaults, name)
        help_text = descriptions[name].replace("%", "%%")
        if default not in (None, (), {}):
            shown_default = _format_size(default) if name.endswith("_bytes") else default
            help_text += f" (default: {shown_default})"
        if isinstance(default, bool):
            group.add_argument(*flags, action=BooleanOptionalAction, help=help_text)
            continue

        metavar = "SIZE" if "_bytes" in name else _metavar(msgspec.inspect.type_info(types[name]))
        if name == "model":
            group.add_argument(*flags, metavar=metavar, help=help_text, action=ModelAction)
        elif serving and name in _TAKE_SEVERAL_VALUES:
            group.add_argument(
                *flags, metavar=metavar, help=help_text, action=SeveralValuesAction, nargs="+"
            )
        else:
            group.add_argument(*flags, metavar=metavar, help=help_text)


def _format_size(num_bytes: int) -> str:
    """Return the size in the largest unit of which it is a whole number."""
    for unit, unit_bytes in (("GiB", 1 << 30), ("MiB", 1 << 20)):
        if num_bytes % unit_bytes == 0:
            return f"{num_bytes // unit_bytes}{unit}"
    return str(num_bytes)


def _metavar(type_info: msgspec.inspect.Type) -> str:
    """Return what a value of that type looks like on the command line."""
    match type_info:
        case msgspec.inspect.Metadata(type=inner) | msgspec.inspect.UnionType(types=[inner, *_]):
            return _metavar(inner)
        case msgspec.inspect.LiteralType(values=values):
            return "{" + ",".join(map(str, values)) + "}"
        case msgspec.inspect.IntType():
            return "N"
        case msgspec.inspect.FloatType():
            return "X"
        case msgspec.inspect.DictType():
            return "JSON"
        case msgspec.inspect.VarTupleType():
            return "A,B"
    return "TEXT"
