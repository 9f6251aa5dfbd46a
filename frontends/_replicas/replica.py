"""Runs one replica's process, and tracks its state and its requests, on the parent's event loop."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from anyio.abc import Process

from frontends._replicas.call import HttpRequest, NotListeningError, ReplicaLostError, call
from frontends._replicas.config import ReplicaConfig
from frontends._replicas.fingerprint import RecentHashes
from frontends._server.auth import keys_by_tenant

# A draining replica gets only the requests that no other can take, and a stopping one gets none.
State = Literal["loading", "ready", "draining", "stopping", "dead"]

CLEAN_EXIT = "has stopped"

_COMMAND = (sys.executable, "-P", "-m", "frontends._commands.replica")
_LOADING_POLL_SECONDS = 0.1
_SERVING_POLL_SECONDS = 1
_MIN_LOADING_TIMEOUT = 120  # A process answers nothing until it has imported its modules.

log = logging.getLogger("foveal")


class Replica:
    """A place in the fleet, which one process after another fills.

    `on_change` is called whenever its state changes or one of its requests ends.
    """

    def __init__(self, config: ReplicaConfig, on_change: Callable[[], None]) -> None:
        self.config = config
        self.index = config.index
        self.state: State = "loading"
        self.num_starts = 0
        self.requests: set[object] = set()
        self.recent = RecentHashes()
        self._on_change = on_change
        self._process: Process | None = None

    @property
    def is_serving(self) -> bool:
        """Return whether its process would answer a request now."""
        return self.state in ("ready", "draining")

    @property
    def pid(self) -> int | None:
        """Return the id of its process, if one is running."""
        return self._process.pid if self._process else None

    def set_state(self, state: State) -> None:
        self.state = state
        self._on_change()

    @contextmanager
    def counting_request(self) -> Iterator[None]:
        """Count one request in the replica's load within the block."""
        request = object()
        self.requests.add(request)
        try:
            yield
        finally:
            self.requests.remove(request)
            self._on_change()

    async def get(self, path: str) -> tuple[int, bytes]:
        """Return the status and the body of the process's answer to a GET of the parent's own."""
        return await self._request("GET", path, body=[])

    async def post(self, path: str, content: object) -> tuple[int, bytes]:
        """Send `content` as JSON, and return the status and the body of the process's answer."""
        return await self._request("POST", path, body=[msgspec.json.encode(content)])

    async def _request(self, method: str, path: str, body: list[bytes]) -> tuple[int, bytes]:
        first_key, *_ = keys_by_tenant(self.config.settings).values()
        headers = [(b"x-api-key", first_key.encode()), (b"content-type", b"application/json")]
        request = HttpRequest(method, path.encode(), headers, body)
        reply_body = bytearray()
        async with call(self.config.socket_path, request) as reply:
            while data := await reply.read():
                reply_body += data
        return reply.status, bytes(reply_body)

    def send_signal(self, number: signal.Signals) -> None:
        """Send a signal to the process, if one is running."""
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def run_process(self, on_loaded: Callable[[], None]) -> str:
        """Start a process, and return how it has ended. Cancelling this kills it."""
        self.num_starts += 1
        self.recent = RecentHashes()
        self.set_state("loading")
        try:
            async with await self._open_process() as process:
                self._process = process
                try:
                    exit_code = await self._watch(process, on_loaded)
                finally:
                    self._process = None
                    with suppress(OSError):  # This also ends the workers that it has started.
                        os.killpg(process.pid, signal.SIGKILL)
        except OSError as error:
            return f"could not be started ({error})"
        finally:
            self.set_state("dead")
        if exit_code == 0:
            return CLEAN_EXIT
        if exit_code < 0:
            return f"was ended by signal {-exit_code}"
        return f"ended with exit code {exit_code}"

    async def _open_process(self) -> Process:
        python_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        return await anyio.open_process(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=None,
            stderr=None,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, python_path))},
            pass_fds=[self.config.handover_descriptor],
            start_new_session=True,  # Ctrl-C then reaches only the parent, which drains it.
        )

    async def _watch(self, process: Process, on_loaded: Callable[[], None]) -> int:
        """Give the process its config, poll its health, and return its exit code."""
        assert process.stdin is not None
        with suppress(anyio.BrokenResourceError):
            await process.stdin.send(msgspec.json.encode(self.config) + b"\n")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll_health, on_loaded)
            exit_code = await process.wait()
            tasks.cancel_scope.cancel()
        return exit_code

    async def _poll_health(self, on_loaded: Callable[[], None]) -> None:
        """Follow the process's health, and kill it if it stops answering."""
        stall_timeout = self.config.settings.stall_timeout
        timeout = max(stall_timeout, _MIN_LOADING_TIMEOUT)
        with anyio.CancelScope(deadline=anyio.current_time() + timeout) as timer:
            while True:
                status = await self._health_status()
                if status == 200 and self.state == "loading":
                    timeout = stall_timeout + _SERVING_POLL_SECONDS
                    # Should it crash, the next must not find responses that were since deleted.
                    os.ftruncate(self.config.handover_descriptor, 0)
                    self.set_state("ready")
                    on_loaded()
                elif status == 503 and self.is_serving:
                    self.set_state("stopping")
                if status is not None:
                    timer.deadline = anyio.current_time() + timeout
                is_loading = self.state == "loading"
                await anyio.sleep(_LOADING_POLL_SECONDS if is_loading else _SERVING_POLL_SECONDS)
        log.error("Replica %d has not answered for %.0f s", self.index, timeout)
        self.send_signal(signal.SIGKILL)

    async def _health_status(self) -> int | None:
        try:
            status, _ = await self.get("/health")
        except (NotListeningError, ReplicaLostError):
            return None
        return status
