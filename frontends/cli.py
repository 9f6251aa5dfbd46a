"""The `foveal` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
import msgspec.inspect

from engine import Engine, EngineError, SamplingParams, Settings
from frontends._commands.ask import ask
from frontends._commands.batch.run import run_batch
from frontends._commands.serve import serve
from frontends._server.status import VERSION

__all__ = ["main", "parser"]

_ASK_SETTINGS = ("model", "device", "media_io_kwargs")
# How the names start of the settings that mean nothing to a batch.
_SERVER_ONLY = re.compile(
    "api_|allowed_origins|client_|encode_only|grpc|max_body|max_conn|max_json|shutdown"
)


def parser() -> argparse.ArgumentParser:
    """The command line. `foveal serve` has a flag for every setting."""
    top = argparse.ArgumentParser(prog="foveal", description="Serve vision-language models.")
    top.add_argument("--version", action="version", version=VERSION)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, usage: str, about: str, settings: Iterable[str]) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, usage=f"foveal {name} {usage}", help=about, description=about, allow_abbrev=False
        )
        _add_settings(command, settings)
        return command

    everything = Settings.descriptions()
    about = "Run the HTTP server, with a playground at its root."
    command = add("serve", "[MODEL] [options]", about, everything)
    command.add_argument("MODEL", nargs="?", help="The same as --model")
    command.add_argument("--host", default="127.0.0.1", help="Address (default: %(default)s)")
    command.add_argument("--port", type=int, default=8000, help="Port (default: %(default)s)")

    about = "Answer one question about some images or videos, without a server."
    command = add("ask", "[MEDIA ...] QUESTION [options]", about, _ASK_SETTINGS)
    command.add_argument(
        "words",
        nargs="+",
        metavar="[MEDIA ...] QUESTION",
        help="Files or http(s) URLs, and then the question, in quotes",
    )
    command.add_argument(
        "--detail",
        choices=("auto", "low", "high"),
        default="auto",
        help="low looks at an image as one tile, which is far quicker (default: auto)",
    )
    command.add_argument("--max-tokens", type=int, metavar="N", help="Longest answer")
    command.add_argument(
        "--temperature", type=float, default=0, metavar="X", help="Randomness (default: 0)"
    )

    about = "Answer a file of requests in OpenAI's batch format. Run it again to resume."
    offline = (name for name in everything if not _SERVER_ONLY.match(name))
    command = add("batch", "FILE [-o FILE] [options]", about, offline)
    command.add_argument("FILE", type=Path, help="One JSON request on each line")
    command.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="If not NAME.results.jsonl beside FILE"
    )
    command.add_argument("--retry-failed", action="store_true", help="Run failed lines again")
    return top


def _add_settings(command: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = command.add_argument_group("settings", "Each is also a variable, FOVEAL_<NAME>.")
    defaults, descriptions = Settings(), Settings.descriptions()
    types = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    for name in names:
        flag, default = f"--{name.replace('_', '-')}", getattr(defaults, name)
        text = descriptions[name].replace("%", "%%")
        if default not in (None, (), {}):
            text += f" (default: {_size(default) if name.endswith('_bytes') else default})"
        if isinstance(default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            shape = _shape(msgspec.inspect.type_info(types[name]))
            group.add_argument(flag, metavar="SIZE" if "_bytes" in name else shape, help=text)


def _size(count: int) -> str:
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("", 1))
    return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)


def _shape(kind: msgspec.inspect.Type) -> str:
    """What a value of that type looks like on the command line."""
    match kind:
        case msgspec.inspect.Metadata(type=inner) | msgspec.inspect.UnionType(types=[inner, *_]):
            return _shape(inner)
        case msgspec.inspect.LiteralType(values=values):
            return f"{{{','.join(map(str, values))}}}"
        case msgspec.inspect.IntType():
            return "N"
        case msgspec.inspect.FloatType():
            return "X"
        case msgspec.inspect.DictType():
            return "JSON"
        case msgspec.inspect.VarTupleType():
            return "A,B"
    return "TEXT"


def _run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name, None) for name in Settings.descriptions()}
    given["model"] = getattr(arguments, "MODEL", None) or given["model"]
    engine = Engine(**{name: value for name, value in given.items() if value is not None})
    if arguments.command == "serve":
        anyio.run(serve, engine, arguments.host, arguments.port)
    elif arguments.command == "ask":
        params = SamplingParams(max_tokens=arguments.max_tokens, temperature=arguments.temperature)
        anyio.run(ask, engine, arguments.words[:-1], arguments.words[-1], arguments.detail, params)
    else:
        source = arguments.FILE
        output = arguments.output or source.parent / f"{source.stem}.results.jsonl"
        anyio.run(run_batch, engine, source, output, arguments.retry_failed)
    return int(engine.engine_dead)


def main() -> None:
    """Run the command given in `sys.argv`."""
    top = parser()
    arguments, rest = top.parse_known_args()
    if rest and arguments.command == "ask" and not any(word.startswith("-") for word in rest):
        arguments.words += rest  # argparse takes only those before the first flag
    elif rest:
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        code = _run(arguments)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        code = 128 + signal.SIGPIPE
    except (EngineError, OSError) as error:
        print(f"foveal: {error}", file=sys.stderr)
        code = 1
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(code)


if __name__ == "__main__":
    main()
