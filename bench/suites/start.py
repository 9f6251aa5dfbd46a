"""Times `foveal serve` until it is healthy, against a process that only loads the model."""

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

from bench.harness.client import complete_chat
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, compile_sources, foveal
from bench.harness.workloads import image_chats

_PLAIN_LOAD_PROGRAM = f"""import os, transformers
transformers.AutoProcessor.from_pretrained({SMOLVLM!r})
transformers.AutoModelForImageTextToText.from_pretrained({SMOLVLM!r}, dtype="float32")
os._exit(0)"""


class _Case(NamedTuple):
    """The conditions of a start, and the most that it may take as a share of a plain load."""

    name: str
    offline: bool
    evicted: bool = False  # If so, the weights are not in the page cache.
    target: float | None = None


# A plain load asks the hub about each file, so the first ratio depends on the network.
_CASES = (
    _Case("with the hub", offline=False, target=0.75),
    _Case("offline", offline=True, target=0.75),
    _Case("offline, from the disk", offline=True, evicted=True),
)


async def run(options: Namespace) -> list[Row]:
    """Return the time to start in each case, and the time to first token just after a start."""
    compile_sources()
    weights_path = hf_hub_download(SMOLVLM, "model.safetensors")
    _time_plain_load()  # This brings the libraries and the weights into the page cache.

    plain_times = defaultdict(list)
    ready_times = defaultdict(list)
    first_ttfts = []
    second_ttfts = []
    for round_index, case in product(range(options.rounds), _CASES):
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1" if case.offline else "0"):
            if case.evicted:
                _evict_from_page_cache(weights_path)
            plain_times[case].append(_time_plain_load())

            if case.evicted:
                _evict_from_page_cache(weights_path)
            start = time.monotonic()
            with Server(foveal(), {"model": SMOLVLM}) as server:
                # Asking for its health all along would take the GIL from the loading thread.
                server.wait_until(lambda: "Loaded " in server.log())
                server.wait_until_ready()
                ready_times[case].append(time.monotonic() - start)
                if not case.offline:
                    first_chat, second_chat = image_chats(round_index, 2)
                    first_ttfts.append((await complete_chat(server.url, first_chat)).ttft)
                    second_ttfts.append((await complete_chat(server.url, second_chat)).ttft)

    rows = []
    for case in _CASES:
        shares = ratios(ready_times[case], plain_times[case])
        rows.append(row(f"{case.name}: start to ready, s", ready_times[case]))
        rows.append(row(f"{case.name}: a plain load, s", plain_times[case]))
        rows.append(row(f"{case.name}: ready / plain", shares, at_most=case.target))
    rows.append(row("first token for the first image, s", first_ttfts))
    rows.append(row("that / for the second", ratios(first_ttfts, second_ttfts)))
    return rows


def _time_plain_load() -> float:
    """Return the seconds that a new process takes to load the model with `transformers`."""
    start = time.monotonic()
    subprocess.check_output([sys.executable, "-c", _PLAIN_LOAD_PROGRAM], stderr=subprocess.STDOUT)
    return time.monotonic() - start


def _evict_from_page_cache(path: str) -> None:
    with open(path, "rb") as file:
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
