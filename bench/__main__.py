"""Each benchmark starts its own server, and loads it from this process."""

import argparse
import asyncio
import importlib
import sys
from pathlib import Path

import msgspec

from bench.report import table

NAMES = ("speed", "caches", "media", "cancel", "stress")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("name", nargs="?", default="speed", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--worker", default="asyncio", choices=("asyncio", "trio"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    arguments = parser.parse_args()
    benchmark = importlib.import_module(f"bench.{arguments.name}")
    rows = asyncio.run(benchmark.run(arguments.rounds, arguments.worker))
    print(table(rows))
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(rows)))
    sys.exit(0 if all(row.met for row in rows) else 1)


if __name__ == "__main__":
    main()
