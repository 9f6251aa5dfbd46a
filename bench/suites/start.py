"""From `foveal serve` to a healthy server, against a process that only loads the model."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from itertools import product
from typing import NamedTuple
from unittest import mock

from huggingface_hub import hf_hub_download

from bench.harness.client import answer
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, compile_sources, foveal
from bench.harness.workloads import questions

_PLAIN_LOAD = f"""import os, transformers
transformers.AutoProcessor.from_pretrained({MODEL!r})
transformers.AutoModelForImageTextToText.from_pretrained({MODEL!r}, dtype="float32")
os._exit(0)"""


class _Case(NamedTuple):
    name: str
    offline: bool
    evicted: bool = False  # the weights are not in the page cache
    target: float | None = None


# A plain load asks the hub about each file, so the first ratio depends on the network.
_CASES = (
    _Case("with the hub", offline=False, target=0.75),
    _Case("offline", offline=True, target=0.75),
    _Case("offline, from the disk", offline=True, evicted=True),
)


async def run(options: Namespace) -> list[Row]:
    compile_sources()
    weights = hf_hub_download(MODEL, "model.safetensors")
    _plain_load()  # brings the libraries and the weights into memory
    plain, ours = defaultdict(list), defaultdict(list)
    first, second = [], []
    for turn, case in product(range(options.rounds), _CASES):
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE=str(int(case.offline))):
            if case.evicted:
                _evict(weights)
            plain[case].append(_plain_load())
            if case.evicted:
                _evict(weights)
            start = time.monotonic()
            with Server(foveal(), {"model": MODEL}) as server:
                # Asking for its health all along would take the GIL from the load.
                server.wait_until(lambda: "Loaded " in server.log())
                server.wait_until_ready()
                ours[case].append(time.monotonic() - start)
                if not case.offline:
                    one, other = questions(turn, 2)
                    first.append((await answer(server.url, one)).first_token)
                    second.append((await answer(server.url, other)).first_token)
    rows = []
    for case in _CASES:
        rows += [
            row(f"{case.name}: start to ready, s", ours[case]),
            row(f"{case.name}: a plain load, s", plain[case]),
            row(
                f"{case.name}: ready / plain", ratios(ours[case], plain[case]), at_most=case.target
            ),
        ]
    return [
        *rows,
        row("first token for the first image, s", first),
        row("that / for the second", ratios(first, second)),
    ]


def _plain_load() -> float:
    start = time.monotonic()
    subprocess.check_output([sys.executable, "-c", _PLAIN_LOAD], stderr=subprocess.STDOUT)
    return time.monotonic() - start


def _evict(path: str) -> None:
    with open(path, "rb") as file:
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
