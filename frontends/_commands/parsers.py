"""Declares the commands of `foveal` and their flags. It runs on the main thread, at the start."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from engine import Settings
from frontends._commands.convert.options import DEFAULTS as CONVERT_DEFAULTS
from frontends._commands.flags import vllm
from frontends._commands.flags.model import ModelAction
from frontends._commands.flags.setting_flags import add_setting_flags
from frontends._commands.flags.spelling import variable_of
from frontends._server.status import VERSION

# One question names no model or adapter, and its files may be anywhere.
_NOT_FOR_ASK = ("served_model_name", "lora_modules", "allowed_local_media_path")
# A setting whose name starts like this means nothing without a server.
_SERVER_ONLY = re.compile(
    "api_|allowed_origins|client_|encode_only|grpc|log_|max_body|max_conn|max_json|shutdown|vllm_"
    "|otlp_|allow_runtime_lora"
)
_CHECK_SETTINGS = (
    "model",
    "revision",
    "download_dir",
    "device",
    "dtype",
    "quantization",
    "model_impl",
    "tensor_parallel_size",
    "threads",
    "max_model_len",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
)
_CONVERT_SETTINGS = (
    *_CHECK_SETTINGS,
    "max_num_seqs",
    "num_speculative_tokens",
    "mm_processor_kwargs",
    "media_memory_bytes",
    "max_media_bytes",
    "max_pixels",
    "page_timeout",
)


class Parsers(NamedTuple):
    """Holds the parser of the whole command line, and that of each command by its name."""

    top_level: ArgumentParser
    commands: dict[str, ArgumentParser]


def build_parsers() -> Parsers:
    """Return new parsers for all commands."""
    top_level = ArgumentParser(prog="foveal", description="Serve vision-language models.")
    top_level.add_argument("--version", action="version", version=VERSION)
    commands = top_level.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, usage: str, about: str, settings: Iterable[str]) -> ArgumentParser:
        command = commands.add_parser(
            name, usage=f"foveal {name} {usage}", help=about, description=about, allow_abbrev=False
        )
        add_setting_flags(command, settings, command_defaults(name), serving=name == "serve")
        return command

    all_settings = Settings.descriptions()
    offline_settings = [name for name in all_settings if not _SERVER_ONLY.match(name)]

    serve = add_command(
        "serve",
        usage="[MODEL] [options]",
        about="Run the HTTP server, with a playground at its root.",
        settings=all_settings,
    )
    _add_model_positional(serve)
    _add_serve_flags(serve)
    vllm.add_flags(serve)

    ask = add_command(
        "ask",
        usage="[MEDIA ...] QUESTION [options]",
        about="Answer one question about some images, documents or videos, without a server.",
        settings=[name for name in offline_settings if name not in _NOT_FOR_ASK],
    )
    _add_ask_flags(ask)

    batch = add_command(
        "batch",
        usage="FILE [-o FILE] [options]",
        about="Answer a file of requests in OpenAI's batch format. Run it again to resume.",
        settings=offline_settings,
    )
    _add_batch_flags(batch)

    convert = add_command(
        "convert",
        usage="FILE_OR_FOLDER ... [options]",
        about="Turn PDFs, TIFFs and images into Markdown. Run it again to resume.",
        settings=_CONVERT_SETTINGS,
    )
    _add_convert_flags(convert)

    check = add_command(
        "check",
        usage="[MODEL] [options]",
        about="Compare a short reply about two images with that of transformers.",
        settings=_CHECK_SETTINGS,
    )
    _add_model_positional(check)
    return Parsers(top_level, dict(commands.choices))


def command_defaults(command: str) -> dict[str, Any]:
    """Return the command's own defaults for settings, except those that a variable overrides."""
    if command != "convert":
        return {}
    return {
        name: value
        for name, value in CONVERT_DEFAULTS.items()
        if not os.environ.get(variable_of(name))
    }


def _add_model_positional(command: ArgumentParser) -> None:
    command.add_argument("MODEL", nargs="?", action=ModelAction, help="The same as --model")


def _add_serve_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--config", metavar="FILE", help="Flags in YAML, which the command line overrides")
    add("--host", default="127.0.0.1", help="Address (default: %(default)s)")
    add("--port", type=int, default=8000, help="Port (default: %(default)s)")
    add(
        "--data-parallel-size",
        "-dp",
        type=_count,
        default=1,
        metavar="N",
        help="Replicas of the model, each in a process of its own, on this one port (default: 1)",
    )
    add("--root-path", default="", metavar="PATH", help="The prefix under which a proxy serves it")
    add("--ssl-certfile", metavar="FILE", help="Serve HTTPS, with this certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="Its private key, if not in the same file")
    add("--ssl-ca-certs", metavar="FILE", help="Authorities that sign clients' certificates")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="Clients' certificates are 0 not asked for, 1 optional or 2 required",
    )
    add("--ssl-ciphers", metavar="TEXT", help="For TLS 1.2, as OpenSSL lists them")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number, at least 1")
    return int(text)


def _add_ask_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "words",
        nargs="+",
        metavar="[MEDIA ...] QUESTION",
        help="Files or http(s) URLs, and then the question, in quotes",
    )
    add(
        "--detail",
        choices=("auto", "low", "high"),
        default="auto",
        help="low looks at an image as one tile, which is far quicker (default: auto)",
    )
    add("--pages", metavar="1-3,7", help="Only these pages of each document")
    add("--max-tokens", type=int, metavar="N", help="Longest answer")
    add("--temperature", type=float, default=0, metavar="X", help="Randomness (default: 0)")


def _add_batch_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("FILE", type=Path, help="One JSON request on each line")
    add("-o", "--output", type=Path, metavar="FILE", help="If not NAME.results.jsonl beside FILE")
    add("--retry-failed", action="store_true", help="Run failed lines again")


def _add_convert_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("words", nargs="+", metavar="FILE_OR_FOLDER", help="A folder counts with all below it")
    add("-o", "--output", type=Path, metavar="FOLDER", help="If not beside each file")
    add("--prompt", metavar="TEXT", help="What to ask about each page, if not for its Markdown")
    add("--max-tokens", type=int, metavar="N", help="Longest reply for a page")
    add("--force", action="store_true", help="Replace Markdown that exists")
    add("--pages", metavar="1-3,7", help="Only these pages of each file")
    add(
        "--format",
        choices=("markdown", "json"),
        default="markdown",
        help="json is docling's document, with a box for each block (default: markdown)",
    )
    add("--images", action="store_true", help="Save the figures, and link to them")
    add("--no-headers", action="store_true", help="Leave out page headers and footers")
    add("--no-check", action="store_true", help="Write the model's reply as it is, unchecked")
    add("--report", type=Path, metavar="FILE", help="Append a JSON line for each page")
    add(
        "--server",
        action="append",
        metavar="URL",
        help="Send the pages to a running server or a gateway. Give it once for each",
    )
