"""Compares the parent's processor time with its replicas', for a token and for an image.

The model is near empty, so a replica does little but the host's work, as it would beside a GPU.
"""

from collections import defaultdict
from pathlib import Path

from bench.harness.load_generator import LoadRequest, random_photo_chats, random_text_chat, run_load
from bench.harness.report import Row, row
from bench.harness.server import Server, cpu_seconds, foveal

_NUM_REPLY_TOKENS = 256
_NUM_PHOTOS = 100


async def run(model: Path, num_rounds: int) -> list[Row]:
    """Return the parent's time for each unit of work, and its share of a replica's."""
    settings = {"model": model, "device": "cpu", "threads": 2, "max_num_seqs": 256}
    shares = defaultdict(list)
    microseconds = defaultdict(list)
    with Server([*foveal(), "--data-parallel-size", "2"], settings) as server:
        server.wait_until_ready()
        await run_load(server.url, [LoadRequest(chat, 8) for chat in random_photo_chats(4)], 2)
        for _ in range(num_rounds):
            photos = [LoadRequest(chat, 1) for chat in random_photo_chats(_NUM_PHOTOS)]
            loads = {
                "a token, at 16 streams": (_text_requests(64), 16),
                "a token, at 256 streams": (_text_requests(256), 256),
                "a new 1024x768 JPEG": (photos, 2),
            }
            for label, (requests, concurrency) in loads.items():
                parent_seconds, replica_seconds = await _measure(server, requests, concurrency)
                num_units = sum(request.num_tokens for request in requests)
                shares[label].append(parent_seconds / replica_seconds)
                microseconds[label].append(parent_seconds / num_units * 1e6)

    rows = []
    for label in shares:
        rows.append(row(f"{label}: the parent's time, us", microseconds[label]))
        rows.append(row(f"{label}: that / a replica's", shares[label], at_most=1 / 8))
    return rows


def _text_requests(count: int) -> list[LoadRequest]:
    return [LoadRequest(random_text_chat(128), _NUM_REPLY_TOKENS) for _ in range(count)]


async def _measure(
    server: Server, requests: list[LoadRequest], concurrency: int
) -> tuple[float, float]:
    """Return the processor time that the load takes in the parent, and in all replicas."""
    processes = server.processes()
    before = [cpu_seconds(process) for process in processes]
    await run_load(server.url, requests, concurrency)
    parent_seconds, *replica_seconds = (
        cpu_seconds(process) - earlier for process, earlier in zip(processes, before, strict=True)
    )
    return parent_seconds, sum(replica_seconds)
