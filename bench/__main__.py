"""The command line: `python -m bench NAME` runs one suite, and prints its figures."""

import argparse
import asyncio
import importlib
import os
import sys
from pathlib import Path

import msgspec

from bench.harness.cards import CARDS
from bench.harness.report import table
from bench.harness.workloads import WORKLOADS
from bench.suites.speed.contests import SIZES, SMALL, WIDTHS

# This maps each benchmark's name on the command line to its module in `bench.suites`.
SUITES = {
    "speed": "speed.run",
    "shapes": "shapes",
    "speculation": "speculation",
    "model": "model",
    "hybrid": "hybrid",
    "sparse": "sparse",
    "general": "general",
    "bf16": "bf16",
    "start": "start",
    "big": "large_models",
    "gpu": "gpu.run",
    "host": "host",
    "caches": "caches",
    "endless": "endless",
    "media": "media",
    "documents": "documents",
    "cancel": "cancel",
    "stress": "stress.run",
    "replicas": "replicas.run",
    "sweep": "sweep",
}
_SIMULATED_GPU_SUITE = "gpu.gpu_simulated"
# The other suites turn speculation off, because replies of a fixed length repeat themselves and
# would flatter it.
_SUITES_WITH_SPECULATION = ("speculation", "documents", "stress.run", _SIMULATED_GPU_SUITE)


def main() -> None:
    """Run the suite that the command line names, and exit with 1 if it misses a target."""
    parser = _build_parser()
    options = parser.parse_args()
    module_name = _choose_suite(parser, options)
    if module_name not in _SUITES_WITH_SPECULATION:
        os.environ["FOVEAL_NUM_SPECULATIVE_TOKENS"] = "0"

    suite = importlib.import_module(f"bench.suites.{module_name}")
    rows = asyncio.run(suite.run(options))

    print(table(rows))
    if options.json:
        options.json.write_bytes(msgspec.json.format(msgspec.json.encode(rows)))
    sys.exit(0 if all(row.met for row in rows) else 1)


def _choose_suite(parser: argparse.ArgumentParser, options: argparse.Namespace) -> str:
    """Return the name of the suite's module, or exit if a flag does not apply to it."""
    if options.simulate and options.name not in ("gpu", "sweep"):
        parser.error("--simulate is for gpu and sweep")
    if options.simulate and options.name == "gpu":
        return _SIMULATED_GPU_SUITE
    if options.model or options.image:
        parser.error("--model and --image are for gpu --simulate")
    return SUITES[options.name]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Each benchmark starts its own server, and loads it from this process.",
    )
    parser.add_argument("name", nargs="?", default="speed", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--worker", default="asyncio", choices=("asyncio", "trio"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")

    speed = parser.add_argument_group("for speed; host takes peers too")
    speed.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=[name for name in WORKLOADS if name != "context"],
        help="default: all but context, which takes minutes",
    )
    speed.add_argument(
        "--sizes", nargs="+", choices=SIZES, default=[SMALL], help=f"default: {SMALL}"
    )
    speed.add_argument(
        "--bits", nargs="+", type=int, choices=WIDTHS, default=WIDTHS, help="default: all"
    )
    speed.add_argument(
        "--checkpoints",
        type=Path,
        metavar="FOLDER",
        help="keep the random checkpoints here, and use those that it has; shapes takes this too",
    )
    speed.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=WHERE",
        help="another server: its URL, or a command to start in which {port} stands for its port",
    )
    speed.add_argument("--chart", type=Path, metavar="FILE", help="draw the main figures as SVG")

    bf16 = parser.add_argument_group("for bf16")
    bf16.add_argument(
        "--files",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="the images and PDFs to ask about; default: drawn ones",
    )

    documents = parser.add_argument_group("for documents")
    documents.add_argument(
        "--folder",
        type=Path,
        help="the PDFs to convert, also with each --peer NAME=COMMAND, in which {file} stands for "
        "one; default: none, to measure memory",
    )

    endless = parser.add_argument_group("for endless")
    endless.add_argument("--turns", type=int, default=1000, help="default: %(default)s")

    stress = parser.add_argument_group("for stress and replicas")
    stress.add_argument(
        "--requests",
        type=int,
        default=10_000,
        help="in the mixed load, or 0 to leave that out; default: %(default)s",
    )

    sweep = parser.add_argument_group("for sweep")
    sweep.add_argument("--types", nargs="+", metavar="MODEL_TYPE", help="default: all")

    gpu = parser.add_argument_group("for gpu")
    gpu.add_argument("--shrunk", action="store_true", help="a tiny model, which needs no GPU")
    gpu.add_argument(
        "--simulate",
        choices=CARDS,
        metavar="CARD",
        help=f"start on a simulated card, and print its memory plan: {', '.join(CARDS)}. "
        "The sweep takes this too",
    )
    gpu.add_argument(
        "--model",
        metavar="FOLDER",
        help="with --simulate; default: the shape of Qwen3-VL-8B, with no values",
    )
    gpu.add_argument(
        "--image",
        type=Path,
        metavar="FILE",
        help="with --simulate, the image to ask about; default: a drawn one of 12 megapixels",
    )
    gpu.add_argument(
        "--output",
        type=Path,
        default=Path("gpu-results"),
        metavar="FOLDER",
        help="for figures, a kernel profile and logs; default: %(default)s",
    )
    return parser


if __name__ == "__main__":
    main()
