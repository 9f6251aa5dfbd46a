"""Starts and ends the follower processes of one machine. Importing this does not import torch.

They are plain subprocesses, as `multiprocessing` lets no daemon have children, and hypercorn's
workers are daemons. Each ends when its standard input does, so none outlives its parent.

On the leader's machine the scheduler thread starts them. On any other, the event loop does.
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
    """A follower's instructions, which it reads as JSON from the first line of standard input."""

    settings: Settings
    rank: int
    port: int  # Rank 0's store listens on this port.
    threads: int


def local_ranks(settings: Settings) -> range:
    """Return the ranks that run on this machine."""
    ranks_per_node = settings.tensor_parallel_size // settings.nnodes
    first_rank = settings.node_rank * ranks_per_node
    return range(first_rank, first_rank + ranks_per_node)


def settings_for_rank(settings: Settings, rank: int) -> Settings:
    """Give a rank its device. A machine's ranks take its GPUs in turn, starting at `device`."""
    device_type, _, first_index = settings.device.partition(":")
    local_rank = rank - local_ranks(settings).start
    index = int(first_index or 0) + local_rank
    device = f"cuda:{index}" if device_type == "cuda" else device_type
    return replace(settings, device=device)


def _follower_environment() -> dict[str, str]:
    """Return this process's environment, changed so that a follower imports this same code."""
    python_path = str(Path(__file__).parents[3])
    inherited_path = os.environ.get("PYTHONPATH")
    if inherited_path:
        python_path += os.pathsep + inherited_path
    return {**os.environ, "PYTHONPATH": python_path, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class Processes:
    """The processes of this machine's followers, which are all of its ranks but rank 0."""

    def __init__(self, settings: Settings, port: int, num_threads: int) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        follower_settings = replace(settings, api_key=None)
        try:
            for rank in local_ranks(settings):
                if rank != 0:
                    self._start(Order(follower_settings, rank=rank, port=port, threads=num_threads))
        except BaseException:
            self.end()
            raise

    def _start(self, order: Order) -> None:
        child = subprocess.Popen(
            COMMAND,
            stdin=subprocess.PIPE,
            env=_follower_environment(),
            start_new_session=True,  # Ctrl-C then spares it, for the requests that still drain.
            bufsize=0,
        )
        self._children[order.rank] = child
        assert child.stdin is not None
        child.stdin.write(msgspec.json.encode(order) + b"\n")

    @property
    def running(self) -> bool:
        """Return whether any follower is still running."""
        return any(child.poll() is None for child in self._children.values())

    def describe_failure(self) -> str | None:
        """Return how the lowest rank that has failed ended, or None if none has failed."""
        for rank, child in self._children.items():
            exit_code = child.poll()
            if not exit_code:
                continue
            if exit_code < 0:
                return f"rank {rank} ended with signal {-exit_code}"
            return f"rank {rank} ended with exit code {exit_code}"
        return None

    def end(self, grace_seconds: float = 0) -> None:
        """Give the followers that long to exit, and then kill them. Any thread may call this."""
        deadline = time.monotonic() + grace_seconds
        for child in self._children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
            child.kill()
            child.wait()
            if child.stdin:
                child.stdin.close()


async def follow(settings: Settings, num_cores: int) -> None:
    """Run the ranks of a machine that does not have rank 0, until they end."""
    if not settings.node_rank:
        raise StartupError("node_rank: machine 0 takes the requests, so enter its engine")
    num_threads = settings.threads or num_cores
    threads_per_rank = max(1, num_threads // len(local_ranks(settings)))
    processes = Processes(settings, settings.master_port, threads_per_rank)
    try:
        while processes.running and not processes.describe_failure():
            await anyio.sleep(_POLL_SECONDS)
        failure = processes.describe_failure()
        if failure:
            raise EngineError(failure)
    finally:
        processes.end()
