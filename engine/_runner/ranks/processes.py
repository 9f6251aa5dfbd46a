"""The processes of one machine's ranks. Importing this does not import torch.

They are plain subprocesses, as `multiprocessing` lets no daemon have children, and hypercorn's
workers are daemons. Each ends when its standard input does, so none outlives its parent.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from engine._api.errors import EngineError, StartupError
from engine._api.settings import Settings

COMMAND = (sys.executable, "-P", "-m", f"{__package__}.follower")
_POLL_SECONDS = 0.1


class Order(msgspec.Struct, frozen=True):
    """What a process is told on its first line."""

    settings: Settings
    rank: int
    port: int
    threads: int


def local_ranks(settings: Settings) -> range:
    count = settings.tensor_parallel_size // settings.nnodes
    return range(settings.node_rank * count, (settings.node_rank + 1) * count)


def for_rank(settings: Settings, rank: int) -> Settings:
    """A machine's ranks take its GPUs in turn, from the one that `device` names."""
    kind, _, first = settings.device.partition(":")
    index = int(first or 0) + rank - local_ranks(settings).start
    return replace(settings, device=f"{kind}:{index}" if kind == "cuda" else kind)


class Processes:
    """All but rank 0, if this machine has that."""

    def __init__(self, settings: Settings, port: int, threads: int) -> None:
        root = str(Path(__file__).parents[3])
        paths = os.pathsep.join(filter(None, (root, os.environ.get("PYTHONPATH"))))
        env = os.environ | {"PYTHONPATH": paths, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        try:
            for rank in filter(None, local_ranks(settings)):
                # In a session of its own, so that Ctrl-C leaves it to the requests that drain.
                self._children[rank] = child = subprocess.Popen(
                    COMMAND, stdin=subprocess.PIPE, env=env, start_new_session=True, bufsize=0
                )
                assert child.stdin
                order = Order(replace(settings, api_key=None), rank, port, threads)
                child.stdin.write(msgspec.json.encode(order) + b"\n")
        except BaseException:
            self.end()
            raise

    @property
    def running(self) -> bool:
        return any(child.poll() is None for child in self._children.values())

    def failure(self) -> str | None:
        """How the first of them that has failed ended."""
        for rank, child in self._children.items():
            if code := child.poll():
                how = f"signal {-code}" if code < 0 else f"exit code {code}"
                return f"rank {rank} ended with {how}"
        return None

    def end(self, grace: float = 0) -> None:
        """From any thread."""
        deadline = time.monotonic() + grace
        for child in self._children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
            child.kill()
            child.wait()
            if child.stdin:
                child.stdin.close()


async def follow(settings: Settings, cores: int) -> None:
    """Runs the ranks of a machine that has not rank 0, until they end."""
    if not settings.node_rank:
        raise StartupError("node_rank: machine 0 takes the requests, so enter its engine")
    threads = max(1, (settings.threads or cores) // len(local_ranks(settings)))
    processes = Processes(settings, settings.master_port, threads)
    try:
        while processes.running and not processes.failure():
            await anyio.sleep(_POLL_SECONDS)
        if failure := processes.failure():
            raise EngineError(failure)
    finally:
        processes.end()
