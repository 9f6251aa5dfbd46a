"""Compares the parent's processor time with its replicas', for a token and for an image.

The model is near empty, so a replica does little but the host's work, as it would beside a GPU.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from bench.harness.load_generator import LoadRequest, random_photo_chats, random_text_chat, run_load
from bench.harness.report import Row, row
from bench.harness.server import Server, cpu_seconds, foveal

_NUM_REPLY_TOKENS = 256
_NUM_PHOTOS = 100
_NUM_TEXT_REQUESTS = 256


async def run(model: Path, num_rounds: int) -> list[Row]:
    """Return the parent's time for each unit of work, and its share of a replica's."""
    settings = {"model": model, "device": "cpu", "threads": 2, "max_num_seqs": 256}
    costs = defaultdict(list)
    with Server([*foveal(), "--data-parallel-size", "2"], settings) as server:
        server.wait_until_ready()
        await run_load(server.url, [LoadRequest(chat, 8) for chat in random_photo_chats(4)], 2)
        for _ in range(num_rounds):
            photos = [LoadRequest(chat, 1) for chat in random_photo_chats(_NUM_PHOTOS)]
            costs["a request with a new JPEG"].append(await _measure(server, photos, 2))
            for num_streams in (16, 256):
                short = await _measure(server, _text_requests(1), num_streams)
                long = await _measure(server, _text_requests(_NUM_REPLY_TOKENS), num_streams)
                costs[f"{num_streams} streams, a whole reply"].append(long)
                costs[f"{num_streams} streams, a further token"].append(
                    (long - short) / (_NUM_REPLY_TOKENS - 1)
                )

    rows = []
    for label, rounds in costs.items():
        parent_seconds, replica_seconds = np.transpose(rounds)
        rows.append(row(f"{label}: the parent's time, us", list(parent_seconds * 1e6)))
        shares = list(parent_seconds / replica_seconds)
        rows.append(row(f"{label}: that / a replica's", shares, at_most=1 / 8))
    return rows


def _text_requests(num_tokens: int) -> list[LoadRequest]:
    return [LoadRequest(random_text_chat(128), num_tokens) for _ in range(_NUM_TEXT_REQUESTS)]


async def _measure(server: Server, requests: list[LoadRequest], concurrency: int) -> np.ndarray:
    """Return the processor time that a request takes in the parent, and in its replica."""
    processes = server.processes()
    before = [cpu_seconds(process) for process in processes]
    await run_load(server.url, requests, concurrency)
    parent_seconds, *replica_seconds = (
        cpu_seconds(process) - earlier for process, earlier in zip(processes, before, strict=True)
    )
    return np.array([parent_seconds / len(requests), sum(replica_seconds) / len(requests)])
