"""The `foveal` command."""

import argparse
import os
import sys

import anyio

from engine import Engine, Settings, StartupError
from frontends._serve import serve

__all__ = ["main", "parser"]


def parser() -> argparse.ArgumentParser:
    """The command line, with a flag for every setting."""
    top = argparse.ArgumentParser(prog="foveal", description="Serve vision-language models.")
    commands = top.add_subparsers(dest="command", required=True)
    about = "Run the HTTP server. Each setting is also a variable, FOVEAL_<NAME>."
    command = commands.add_parser("serve", help=about, description=about, allow_abbrev=False)
    command.add_argument("MODEL", nargs="?", help="the same as --model")
    command.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    command.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    group = command.add_argument_group("settings")
    defaults = Settings()
    for name, description in Settings.descriptions().items():
        flag, default = f"--{name.replace('_', '-')}", getattr(defaults, name)
        if isinstance(default, bool):
            action = argparse.BooleanOptionalAction
            group.add_argument(flag, action=action, help=f"{description} (default: {default})")
        else:
            shown = f" (default: {default})" if default else ""
            group.add_argument(flag, metavar="X", help=description + shown)
    return top


def main() -> None:
    """Run the command given in `sys.argv`."""
    arguments = parser().parse_args()
    arguments.model = arguments.MODEL or arguments.model
    given = {name: getattr(arguments, name) for name in Settings.descriptions()}
    try:
        engine = Engine(**{name: value for name, value in given.items() if value is not None})
        anyio.run(serve, engine, arguments.host, arguments.port)
    except StartupError as error:
        sys.exit(f"foveal: {error}")
    sys.stdout.flush()
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(1 if engine.engine_dead else 0)


if __name__ == "__main__":
    main()
