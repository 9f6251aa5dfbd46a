"""A real server process on loopback, for the benchmarks and the tests."""

import compileall
import os
import socket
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

IDLE_GAUGES = ("requests_running", "requests_waiting", "kv_blocks_in_use", "media_jobs")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def compile_sources() -> None:
    """Before a start is timed. pip does this for what it installs, but not for a clone."""
    for package in ("engine", "frontends", "media"):
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)


def hypercorn(worker: str = "asyncio", app: str = "frontends.asgi:app") -> list[str]:
    return [sys.executable, "-m", "hypercorn", app, "-k", worker, "--bind", "127.0.0.1:{port}"]


def foveal(module: str = "frontends.cli") -> list[str]:
    return [sys.executable, "-m", module, "serve", "--port", "{port}"]


class Server:
    """Runs `command`, with `{port}` filled in and `settings` as variables, inside a `with`."""

    launch: ClassVar[Callable[..., "subprocess.Popen[bytes]"]] = subprocess.Popen

    def __init__(self, command: Sequence[str], settings: Mapping[str, object]) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [word.replace("{port}", str(self.port)) for word in command]
        self._variables = {f"FOVEAL_{name.upper()}": str(v) for name, v in settings.items()}
        key = settings.get("api_key")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}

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
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def worker(self) -> psutil.Process:
        """The process that holds the model."""
        return max(self.processes(), key=lambda process: process.memory_info().rss)

    def log(self) -> str:
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def wait_until(self, condition: Callable[[], object], seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(httpx2.TransportError):
                if condition():
                    return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not get there. Its log:\n{self.log()[-4000:]}")
            time.sleep(0.02)

    def wait_until_ready(self, seconds: float = 900) -> Self:
        self.wait_until(lambda: self.http.get("/health").status_code == 200, seconds)
        return self

    def wait_until_idle(self) -> None:
        self.wait_until(lambda: not any(map(self.metrics().get, IDLE_GAUGES)))

    def metrics(self) -> dict[str, float]:
        """By name, without `foveal_`."""
        lines = self.http.get("/metrics").text.splitlines()
        samples = [line.rsplit(" ", 1) for line in lines if line.startswith("foveal_")]
        return {name.removeprefix("foveal_"): float(value) for name, value in samples}
