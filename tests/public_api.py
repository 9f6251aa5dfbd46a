"""Lists the public names, flags and routes: `python -m tests.public_api > docs/api.txt`."""

import argparse
import inspect
import typing

import msgspec

import engine
import media
from frontends import asgi, cli
from frontends._app.http_app import ROUTES


def _default(value):
    return "..." if callable(value) or len(repr(value)) > 50 or "<" in repr(value) else repr(value)


def _parameters(function):
    """Yield the parameters, with each key of an `Unpack[TypedDict]` as a keyword of its own."""
    for parameter in inspect.signature(function).parameters.values():
        if str(parameter.annotation).startswith("Unpack["):
            [options] = typing.get_args(
                typing.get_type_hints(inspect.unwrap(function))[parameter.name]
            )
            for name in options.__annotations__:
                yield inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None)
        else:
            yield parameter


def _signature(function):
    words = []
    for parameter in _parameters(function):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={_default(parameter.default)}"
        if parameter.name != "self":
            words.append(stars + parameter.name + default)
    return f"({', '.join(words)})"


def _describe(name, value):
    if inspect.isclass(value):
        if issubclass(value, BaseException):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        elif value is engine.Settings:
            for field in msgspec.structs.fields(value):
                shown = (
                    field.default_factory() if field.default is msgspec.NODEFAULT else field.default
                )
                yield f"{name}.{field.name} = {shown!r}"
        elif issubclass(value, msgspec.Struct):  # its annotations may name torch, unimported
            defaults = map(_default, reversed(value.__struct_defaults__))
            fields = [(f, next(defaults, None)) for f in reversed(value.__struct_fields__)]
            words = [field if shown is None else f"{field}={shown}" for field, shown in fields]
            yield f"{name}({', '.join(reversed(words))})".replace("=NODEFAULT", "")
        else:
            yield name + ("" if value is engine.Stream else _signature(value))
        for member, inner in vars(value).items():
            if not member.startswith("_") and not inspect.ismemberdescriptor(inner):
                yield from _describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isroutine(value):
        yield name + _signature(value) + (" async" if inspect.iscoroutinefunction(value) else "")
    else:
        yield name


def _flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        elif action.dest != "help" and action.help != argparse.SUPPRESS:  # vllm.md lists those
            yield f"{name} {' '.join(action.option_strings) or action.dest}"


def listing():
    lines = []
    for module in (engine, media, asgi):
        for name in module.__all__:
            lines += _describe(f"{module.__name__}.{name}", getattr(module, name))
    lines += _flags("foveal", cli.parser())
    for route in ROUTES:
        lines.append(f"{' '.join(sorted(route.methods - {'HEAD'}))} {route.path}")
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    print(listing(), end="")
