"""Reads the `foveal` command line, runs its command on the main thread, and exits."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from engine import Engine, EngineError, SamplingParams, Settings, StartupError
from frontends._app import torch_threads
from frontends._app.listening import ListenOptions
from frontends._commands.ask import ask
from frontends._commands.batch.run import run_batch
from frontends._commands.check import check, dtype_to_check
from frontends._commands.convert.options import ConvertOptions
from frontends._commands.convert.summary import EXIT_SOME_FAILED
from frontends._commands.flags import vllm
from frontends._commands.flags.advice import advice, advising_in_log
from frontends._commands.flags.model import model_argument
from frontends._commands.flags.reading import parse_words
from frontends._commands.flags.spelling import UsageError, flag_of, variable_of
from frontends._commands.parsers import build_parsers, command_defaults
from frontends._commands.serve import serve
from frontends._replicas.parent import serve_replicas
from frontends._server.logs import log_to_stderr, report_exit, use_log_format

__all__ = ["main", "parser"]


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command line. `foveal serve` has a flag for every setting."""
    return build_parsers().top_level


def _parse_command_line(words: list[str]) -> argparse.Namespace:
    """Return the arguments of the command that the first word names, or exit with its usage."""
    parsers = build_parsers()
    if not words or words[0] not in parsers.commands:
        # This exits. It sees one word only, as an error would quote the next, which may be a key.
        parsers.top_level.parse_args(words[:1])
        parsers.top_level.error("the command must come first")
    command, *command_words = words
    command_parser = parsers.commands[command]

    # Parsing a minimal command line shows which arguments the command has.
    minimal_words = [] if command == "serve" else ["any"]
    argument_names = vars(command_parser.parse_args(minimal_words)).keys()
    try:
        arguments = parse_words(command_parser, command_words, argument_names)
        if command == "serve":
            arguments.verdicts = vllm.verdicts(arguments)
            arguments.num_speculative_tokens = vllm.speculative_tokens(arguments)
    except UsageError as error:
        command_parser.error(str(error))
    arguments.command = command
    arguments.flags = _flags_for_errors(arguments, argument_names)
    return arguments


def _flags_for_errors(arguments: argparse.Namespace, names: Iterable[str]) -> frozenset[str]:
    """Return the flags that an error may name. A value from a variable is named as that."""
    flags = set()
    for name in names:
        has_variable = name in Settings.descriptions() and os.environ.get(variable_of(name))
        if not has_variable or getattr(arguments, name) is not None:
            flags.add(flag_of(name))
    return frozenset(flags)


def _settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the command line or `--config` has set."""
    settings = {name: getattr(arguments, name, None) for name in Settings.descriptions()}
    settings["model"] = model_argument(arguments)
    domains = settings["allowed_media_domains"]
    if isinstance(domains, list):
        # Each value may itself have commas, so the setting splits the whole again.
        settings["allowed_media_domains"] = ",".join(map(str, domains))
    return {name: value for name, value in settings.items() if value is not None}


def _run_serve(engine: Engine, arguments: argparse.Namespace) -> int:
    log_to_stderr(engine.settings)
    log = logging.getLogger("foveal")
    for level, message in [*arguments.verdicts, *vllm.unused_variables(os.environ)]:
        log.log(level, "%s", message)
    options = msgspec.convert(arguments, ListenOptions, from_attributes=True)
    with advising_in_log(arguments.flags):
        if arguments.data_parallel_size > 1:
            num_replicas = arguments.data_parallel_size
            run = partial(serve_replicas, engine.settings, options, num_replicas, arguments.flags)
            # The parent does little but move bytes, which uvloop does in C.
            return anyio.run(run, backend_options={"use_uvloop": True})
        anyio.run(serve, engine, options)
    return _exit_code(engine)


def _run_ask(engine: Engine, arguments: argparse.Namespace) -> int:
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=arguments.temperature)
    *media, question = arguments.words
    anyio.run(ask, engine, media, question, arguments.detail, params, arguments.pages)
    return _exit_code(engine)


def _run_batch(engine: Engine, arguments: argparse.Namespace) -> int:
    source = arguments.FILE
    output = arguments.output or source.parent / f"{source.stem}.results.jsonl"
    num_failed = anyio.run(run_batch, engine, source, output, arguments.retry_failed)
    if num_failed and not engine.engine_dead:
        return EXIT_SOME_FAILED
    return _exit_code(engine)


def _run_convert(engine: Engine, arguments: argparse.Namespace) -> int:
    # This imports OpenCV, which no other command should wait for.
    from frontends._commands.convert.run import convert

    options = msgspec.convert(arguments, ConvertOptions, from_attributes=True)
    paths = [Path(word) for word in arguments.words]
    return anyio.run(convert, engine, paths, options)


def _exit_code(engine: Engine) -> int:
    return 1 if engine.engine_dead else 0


def _run_command(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    settings = command_defaults(arguments.command) | _settings_from(arguments)
    engine = Engine(**settings)
    if arguments.command == "check":
        engine = Engine(**settings | {"dtype": dtype_to_check(engine.settings)})
    if getattr(arguments, "data_parallel_size", 1) > 1 and engine.settings.nnodes > 1:
        raise StartupError("nnodes: --data-parallel-size is for one machine; use a gateway")
    if engine.settings.node_rank:  # Whatever the command, a further machine only follows the first.
        anyio.run(engine.follow)
        return _exit_code(engine)
    if arguments.command == "serve":
        return _run_serve(engine, arguments)
    if arguments.command == "ask":
        return _run_ask(engine, arguments)
    if arguments.command == "batch":
        return _run_batch(engine, arguments)
    if arguments.command == "convert":
        return _run_convert(engine, arguments)
    assert arguments.command == "check"
    return anyio.run(check, engine)


def main() -> None:
    """Run the command given in `sys.argv`."""
    arguments = _parse_command_line(sys.argv[1:])
    torch_threads.shorten_spin()
    if arguments.command == "serve":
        use_log_format(arguments.log_format)
    try:
        exit_code = _run_command(arguments)
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
    except BrokenPipeError:  # The reader of the output has gone, as `| head` does.
        exit_code = 128 + signal.SIGPIPE
    except EngineError as error:
        report_exit(advice(error, arguments.flags))
        exit_code = 1
    except OSError as error:
        report_exit(str(error))
        exit_code = 1
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
