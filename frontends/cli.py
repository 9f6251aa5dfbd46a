"""The `foveal` command."""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
import msgspec.inspect

from engine import Engine, EngineError, SamplingParams, Settings
from frontends._app.lifespan import log_to_stderr
from frontends._commands.ask import ask
from frontends._commands.batch.run import run_batch
from frontends._commands.check import check
from frontends._commands.convert import run as converting
from frontends._commands.flags import vllm
from frontends._commands.flags.advice import advice, advising_in_log
from frontends._commands.flags.model import Model, Several, given_model
from frontends._commands.flags.reading import read_words
from frontends._commands.flags.spelling import UsageError, flag_of
from frontends._commands.serve import Listening, serve
from frontends._server.status import VERSION

__all__ = ["main", "parser"]

# One question names no model or adapter, and its files may be anywhere.
_NOT_FOR_ASK = ("served_model_name", "lora_modules", "allowed_local_media_path")
# How the names start of the settings that mean nothing to a batch.
_SERVER_ONLY = re.compile(
    "api_|allowed_origins|client_|encode_only|grpc|log_|max_body|max_conn|max_json|shutdown|vllm_"
)
_CHECK_SETTINGS = (
    *(
        "model",
        "revision",
        "download_dir",
        "device",
        "dtype",
        "quantization",
        "model_impl",
        "tensor_parallel_size",
    ),
    *("threads", "max_model_len", "kv_cache_memory_bytes", "gpu_memory_utilization"),
)
_CONVERT_SETTINGS = (
    *(*_CHECK_SETTINGS, "max_num_seqs", "num_speculative_tokens"),
    *("mm_processor_kwargs", "media_memory_bytes", "max_media_bytes", "max_pixels", "page_timeout"),
)
_SEVERAL = ("api_key", "served_model_name", "allowed_media_domains", "lora_modules")
_SHORT = (
    ("quantization", "-q"),
    ("tensor_parallel_size", "-tp"),
    ("tensor_parallel_size", "--tensor-parallel"),
    ("num_speculative_tokens", "--spec-tokens"),
    ("log_level", "--uvicorn-log-level"),
)


def parser() -> argparse.ArgumentParser:
    """The command line. `foveal serve` has a flag for every setting."""
    return _parsers()[0]


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(prog="foveal", description="Serve vision-language models.")
    top.add_argument("--version", action="version", version=VERSION)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, usage: str, about: str, settings: Iterable[str]) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, usage=f"foveal {name} {usage}", help=about, description=about, allow_abbrev=False
        )
        _add_settings(command, settings, _defaults(name), serving=name == "serve")
        return command

    everything = Settings.descriptions()
    about = "Run the HTTP server, with a playground at its root."
    command = add("serve", "[MODEL] [options]", about, everything)
    _add_server_flags(command)
    vllm.add_flags(command)

    offline = [name for name in everything if not _SERVER_ONLY.match(name)]
    asking = [name for name in offline if name not in _NOT_FOR_ASK]
    about = "Answer one question about some images, documents or videos, without a server."
    command = add("ask", "[MEDIA ...] QUESTION [options]", about, asking)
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
    command.add_argument("--pages", metavar="1-3,7", help="Only these pages of each document")
    command.add_argument("--max-tokens", type=int, metavar="N", help="Longest answer")
    command.add_argument(
        "--temperature", type=float, default=0, metavar="X", help="Randomness (default: 0)"
    )

    about = "Answer a file of requests in OpenAI's batch format. Run it again to resume."
    command = add("batch", "FILE [-o FILE] [options]", about, offline)
    command.add_argument("FILE", type=Path, help="One JSON request on each line")
    command.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="If not NAME.results.jsonl beside FILE"
    )
    command.add_argument("--retry-failed", action="store_true", help="Run failed lines again")

    about = "Turn PDFs, TIFFs and pictures into Markdown. Run it again to resume."
    _add_convert_flags(add("convert", "FILE_OR_FOLDER ... [options]", about, _CONVERT_SETTINGS))

    about = "Compare a short reply about two pictures with that of transformers."
    command = add("check", "[MODEL] [options]", about, _CHECK_SETTINGS)
    command.add_argument("MODEL", nargs="?", action=Model, help="The same as --model")
    return top, dict(commands.choices)


def _add_convert_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("words", nargs="+", metavar="FILE_OR_FOLDER", help="A folder counts with all below it")
    add("-o", "--output", type=Path, metavar="FOLDER", help="If not beside each file")
    add("--prompt", metavar="TEXT", help="What to ask about each page, if not for its Markdown")
    add("--max-tokens", type=int, metavar="N", help="Longest reply for a page")
    add("--force", action="store_true", help="Replace Markdown that exists")


def _defaults(command: str) -> Mapping[str, Any]:
    """Those of a command's own, which a variable overrides."""
    own = converting.DEFAULTS if command == "convert" else {}
    return {name: v for name, v in own.items() if not os.environ.get(f"FOVEAL_{name.upper()}")}


def _add_server_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("MODEL", nargs="?", action=Model, help="The same as --model")
    add("--config", metavar="FILE", help="Flags in YAML, which the command line overrides")
    add("--host", default="127.0.0.1", help="Address (default: %(default)s)")
    add("--port", type=int, default=8000, help="Port (default: %(default)s)")
    add("--root-path", default="", metavar="PATH", help="The prefix under which a proxy serves it")
    add("--ssl-certfile", metavar="FILE", help="Serve HTTPS, with this certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="Its private key, if not in the same file")
    add("--ssl-ca-certs", metavar="FILE", help="Authorities that sign clients' certificates")
    about = "Clients' certificates are 0 not asked for, 1 optional or 2 required"
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help=about)
    add("--ssl-ciphers", metavar="TEXT", help="For TLS 1.2, as OpenSSL lists them")


def _add_settings(
    command: argparse.ArgumentParser, names: Iterable[str], own: Mapping[str, Any], serving: bool
) -> None:
    group = command.add_argument_group("settings", "Each is also a variable, FOVEAL_<NAME>.")
    defaults, descriptions = Settings(**own), Settings.descriptions()
    types = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    for name in names:
        flags = [flag_of(name), *(other for each, other in _SHORT if each == name)]
        default = getattr(defaults, name)
        text = descriptions[name].replace("%", "%%")
        if default not in (None, (), {}):
            text += f" (default: {_size(default) if name.endswith('_bytes') else default})"
        if isinstance(default, bool):
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
            continue
        how: dict[str, Any] = {"action": Model} if name == "model" else {}
        if serving and name in _SEVERAL:  # elsewhere, the next word may be a file
            how = {"action": Several, "nargs": "+"}
        shape = "SIZE" if "_bytes" in name else _shape(msgspec.inspect.type_info(types[name]))
        group.add_argument(*flags, metavar=shape, help=text, **how)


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


def _read(words: list[str]) -> argparse.Namespace:
    top, commands = _parsers()
    if (command := commands.get(words[0] if words else "")) is None:
        top.parse_args(words[:1])  # exits; an error would quote the next word, which may be a key
        top.error("the command must come first")
    names = vars(command.parse_args([] if words[0] == "serve" else ["any"]))
    try:
        arguments = read_words(command, words[1:], names)
        if words[0] == "serve":
            arguments.verdicts = vllm.verdicts(arguments)
            arguments.num_speculative_tokens = vllm.speculative_tokens(arguments)
    except UsageError as error:
        command.error(str(error))
    arguments.command = words[0]
    arguments.flags = _flags_to_name(arguments, names)
    return arguments


def _flags_to_name(arguments: argparse.Namespace, names: Iterable[str]) -> frozenset[str]:
    """Return the flags that an error may name. A value from a variable is named as that."""
    flags = set()
    for name in names:
        has_variable = name in Settings.descriptions() and os.environ.get(f"FOVEAL_{name.upper()}")
        if not has_variable or getattr(arguments, name) is not None:
            flags.add(flag_of(name))
    return frozenset(flags)


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in Settings.descriptions()}
    given["model"] = given_model(arguments)
    if isinstance(domains := given["allowed_media_domains"], list):
        given["allowed_media_domains"] = ",".join(map(str, domains))  # each may have commas
    return {name: value for name, value in given.items() if value is not None}


def _run(arguments: argparse.Namespace) -> int:
    engine = Engine(**{**_defaults(arguments.command), **_settings(arguments)})
    if engine.settings.node_rank:
        anyio.run(engine.follow)
    elif arguments.command == "serve":
        log_to_stderr(engine.settings)
        for level, line in [*arguments.verdicts, *vllm.unused_variables(os.environ)]:
            logging.getLogger("foveal").log(level, "%s", line)
        with advising_in_log(arguments.flags):
            anyio.run(serve, engine, msgspec.convert(arguments, Listening, from_attributes=True))
    elif arguments.command == "ask":
        params = SamplingParams(max_tokens=arguments.max_tokens, temperature=arguments.temperature)
        *media, question = arguments.words
        anyio.run(ask, engine, media, question, arguments.detail, params, arguments.pages)
    elif arguments.command == "check":
        return anyio.run(check, engine)
    elif arguments.command == "convert":
        options = msgspec.convert(arguments, converting.Options, from_attributes=True)
        return anyio.run(converting.convert, engine, [*map(Path, arguments.words)], options)
    else:
        source = arguments.FILE
        output = arguments.output or source.parent / f"{source.stem}.results.jsonl"
        failed = anyio.run(run_batch, engine, source, output, arguments.retry_failed)
        if failed and not engine.engine_dead:
            return converting.SOME_FAILED
    return int(engine.engine_dead)


def main() -> None:
    """Run the command given in `sys.argv`."""
    arguments = _read(sys.argv[1:])
    try:
        code = _run(arguments)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        code = 128 + signal.SIGPIPE
    except EngineError as error:
        print(f"foveal: {advice(error, arguments.flags)}", file=sys.stderr)
        code = 1
    except OSError as error:
        print(f"foveal: {error}", file=sys.stderr)
        code = 1
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(code)


if __name__ == "__main__":
    main()
