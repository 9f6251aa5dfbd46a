"""Starts a real server process on loopback, and watches it from a benchmark or a test."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Self

import httpx2
import psutil

from bench.harness.ports import reserve_port

# Each of these gauges is zero when the server has no work.
IDLE_GAUGES = ("requests_running", "requests_waiting", "kv_blocks_in_use", "media_jobs")


def compile_sources() -> None:
    """Compile the sources to bytecode, so that a timed start does not include that work.

    pip does this for what it installs, but not for a clone.
    """
    for package in ("engine", "frontends", "media"):
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)


def cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system time that a process has used, without its children's."""
    times = process.cpu_times()
    return times.user + times.system


def hypercorn(worker: str = "asyncio", app: str = "frontends.asgi:app") -> list[str]:
    """Return the command that serves an ASGI app with hypercorn, for `Server`."""
    return [sys.executable, "-m", "hypercorn", app, "-k", worker, "--bind", "127.0.0.1:{port}"]


def foveal(module: str = "frontends.cli") -> list[str]:
    """Return the command `foveal serve`, with `module` as its entry point, for `Server`."""
    return [sys.executable, "-m", module, "serve", "--port", "{port}"]


class Server:
    """A server process that runs for the length of a `with` block.

    A free port replaces `{port}` in `command`. Each of `settings` becomes a `FOVEAL_*` variable.
    """

    # The tests replace this, to start their servers by forking.
    launch: ClassVar[Callable[..., "subprocess.Popen[bytes]"]] = subprocess.Popen

    def __init__(self, command: Sequence[str], settings: Mapping[str, object]) -> None:
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [word.replace("{port}", str(self.port)) for word in command]
        self._variables = {f"FOVEAL_{name.upper()}": str(value) for name, value in settings.items()}
        api_key = settings.get("api_key")
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile("a")
        self.process = Server.launch(
            self._command, env=os.environ | self._variables, stdout=self._log, stderr=self._log
        )
        self.http = httpx2.Client(
            base_url=self.url, headers=self.headers, timeout=300, trust_env=False
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.http.close()
        if self.process.poll() is None:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._log.close()

    def processes(self) -> list[psutil.Process]:
        """Return the server's process, followed by all its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def worker(self) -> psutil.Process:
        """Return the process that holds the model, which is the one with the most memory."""
        return max(self.processes(), key=lambda process: process.memory_info().rss)

    def log(self) -> str:
        """Return all that the server has written to stdout and stderr so far."""
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def wait_until(self, condition: Callable[[], object], seconds: float = 120) -> None:
        """Poll until `condition` holds. Raise `RuntimeError` if the server exits or time is up."""
        deadline = time.monotonic() + seconds
        while True:
            with suppress(httpx2.TransportError):
                if condition():
                    return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not get there. Its log:\n{self.log()[-4000:]}")
            time.sleep(0.02)

    def wait_until_ready(self, seconds: float = 900) -> Self:
        """Wait until `/health` answers with 200."""
        self.wait_until(lambda: self.http.get("/health").status_code == 200, seconds)
        return self

    def wait_until_idle(self) -> None:
        """Wait until the server has no request, KV block or media job in use."""

        def is_idle() -> bool:
            metrics = self.metrics()
            return not any(metrics.get(gauge) for gauge in IDLE_GAUGES)

        self.wait_until(is_idle)

    def metrics(self) -> dict[str, float]:
        """Return the samples of `/metrics` by name, without the prefix `foveal_`."""
        lines = self.http.get("/metrics").text.splitlines()
        samples = [line.rsplit(" ", 1) for line in lines if line.startswith("foveal_")]
        return {name.removeprefix("foveal_"): float(value) for name, value in samples}
