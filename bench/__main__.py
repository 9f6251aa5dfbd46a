"""Each benchmark starts its own server, and loads it from this process."""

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

# The module in `bench.suites` of each benchmark, by its name on the command line.
SUITES = {
    "speed": "speed",
    "speculation": "speculation",
    "model": "model",
    "hybrid": "hybrid",
    "general": "general",
    "bf16": "bf16",
    "start": "start",
    "big": "large_models",
    "gpu": "gpu.run",
    "host": "host",
    "caches": "caches",
    "media": "media",
    "documents": "documents",
    "cancel": "cancel",
    "stress": "stress.mixed_load",
    "sweep": "sweep",
}
# Elsewhere speculation is off: replies of a fixed length repeat themselves, and would flatter it.
_SPECULATING = ("speculation", "documents", "stress.mixed_load", "gpu.gpu_simulated")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("name", nargs="?", default="speed", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--worker", default="asyncio", choices=("asyncio", "trio"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    speed = parser.add_argument_group("for speed; host takes peers too")
    speed.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    speed.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=WHERE",
        help="another server: its URL, or a command to start in which {port} stands for its port",
    )
    speed.add_argument("--chart", type=Path, metavar="FILE", help="draw the main figures as SVG")
    documents = parser.add_argument_group("for documents")
    about = "in a round, or 0 for only the trial of memory; default: %(default)s"
    documents.add_argument("--pages", type=int, default=8, help=about)
    stress = parser.add_argument_group("for stress")
    stress.add_argument(
        "--requests",
        type=int,
        default=10_000,
        help="in the mixed load, or 0 for only the trials of memory; default: %(default)s",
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
    about = "with --simulate; default: the shape of Qwen3-VL-8B, with no values"
    gpu.add_argument("--model", metavar="FOLDER", help=about)
    about = "with --simulate, the image to ask about; default: a drawn one of 12 megapixels"
    gpu.add_argument("--image", type=Path, metavar="FILE", help=about)
    gpu.add_argument(
        "--output",
        type=Path,
        default=Path("gpu-results"),
        metavar="FOLDER",
        help="for figures, a kernel profile and logs; default: %(default)s",
    )
    arguments = parser.parse_args()
    name = arguments.name
    if arguments.simulate and name not in ("gpu", "sweep"):
        parser.error("--simulate is for gpu and sweep")
    module = SUITES[name]
    if name == "gpu" and arguments.simulate:
        module = "gpu.gpu_simulated"
    elif arguments.model or arguments.image:
        parser.error("--model and --image are for gpu --simulate")
    if module not in _SPECULATING:
        os.environ["FOVEAL_NUM_SPECULATIVE_TOKENS"] = "0"
    benchmark = importlib.import_module(f"bench.suites.{module}")
    rows = asyncio.run(benchmark.run(arguments))
    print(table(rows))
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(rows)))
    sys.exit(0 if all(row.met for row in rows) else 1)


if __name__ == "__main__":
    main()
