"""Keeps all replicas running, restarts them in turn, and drains them, on the parent's loop."""

import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import anyio

from engine import UnavailableError
from frontends._replicas.config import ReplicaConfig
from frontends._replicas.replica import CLEAN_EXIT, Replica

_MAX_BACKOFF_SECONDS = 30
_EXIT_SECONDS = 30  # A replica that has drained has this long to hand over its responses and exit.

log = logging.getLogger("foveal")


class Supervisor:
    """Owns the replicas, and is the one source of the whole server's health.

    `before_stop` is awaited for a replica that is about to be restarted, once it is idle.
    """

    def __init__(
        self, configs: Sequence[ReplicaConfig], before_stop: Callable[[Replica], Awaitable[None]]
    ) -> None:
        self.replicas = [Replica(config, self._notify) for config in configs]
        self.fatal_error: str | None = None
        self._before_stop = before_stop
        self._shutdown_timeout = configs[0].settings.shutdown_timeout
        self._loaded: set[Replica] = set()  # These have been ready at least once.
        self._is_shutting_down = False
        self._changed = anyio.Event()
        # An engine measures the GPU's free memory as it loads, so those on one GPU take turns.
        self._gpu_locks = {config.settings.device: anyio.Semaphore(1) for config in configs}

    @property
    def state(self) -> Literal["loading", "ready", "draining", "dead"]:
        """Return the server's stage of life. It is first ready when every replica has loaded."""
        if self.fatal_error is not None:
            return "dead"
        if self._is_shutting_down:
            return "draining"
        has_started = len(self._loaded) == len(self.replicas)
        return "ready" if has_started and self._any_is_serving() else "loading"

    @property
    def is_closing(self) -> bool:
        """Return whether the server will never take a request again."""
        return self._is_shutting_down or self.fatal_error is not None

    def refusal(self) -> UnavailableError:
        """Return an error that says why no replica can take a request."""
        if self.fatal_error is not None:
            return UnavailableError(self.fatal_error)
        if self._is_shutting_down:
            return UnavailableError("the engine is shutting down")
        return UnavailableError("the model is loading")

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the states and the requests of the replicas."""
        while not condition():
            await self._changed.wait()

    async def run(self) -> None:
        """Keep every replica running, until they have been drained or there is a fatal error."""
        scopes = {replica: anyio.CancelScope() for replica in self.replicas}

        async def run_replica(replica: Replica) -> None:
            with scopes[replica]:
                await self._keep_running(replica)

        async with anyio.create_task_group() as tasks:
            for replica in self.replicas:
                tasks.start_soon(run_replica, replica)
            await self.wait_until(lambda: self.is_closing)
            deadline = anyio.current_time() + self._shutdown_timeout + _EXIT_SECONDS
            for replica, scope in scopes.items():
                if replica.state in ("loading", "dead"):
                    scope.cancel()
                else:
                    scope.deadline = deadline
                    replica.set_state("stopping")
                    replica.send_signal(signal.SIGTERM)

    def begin_shutdown(self) -> None:
        """Refuse new requests. `run` returns once each replica has drained its own."""
        self._is_shutting_down = True
        self._notify()

    async def restart_in_turn(self) -> None:
        """Replace each replica's process, while all the others serve."""
        if self.is_closing:
            return
        log.info("Restarting the replicas in turn")
        for replica in self.replicas:
            await self._wait_until_all_are_ready()
            await self._restart(replica)
        await self._wait_until_all_are_ready()
        log.info("All replicas have been restarted")

    async def _wait_until_all_are_ready(self) -> None:
        await self.wait_until(lambda: all(replica.state == "ready" for replica in self.replicas))

    async def _restart(self, replica: Replica) -> None:
        """Let the replica's requests finish, however long they take, and then end its process."""
        pid = replica.pid
        # Its stored conversations go on until the requests that it has now are done. Only then do
        # they wait for its successor, or a steady flow of them could put the restart off for ever.
        replica.set_state("draining")
        earlier_requests = set(replica.requests)
        await self.wait_until(lambda: earlier_requests.isdisjoint(replica.requests))
        if replica.state != "draining":  # It has died meanwhile, or the server is shutting down.
            return
        replica.set_state("stopping")
        await self.wait_until(lambda: not replica.requests or replica.pid != pid)
        await self._before_stop(replica)
        if replica.pid == pid:
            replica.send_signal(signal.SIGTERM)

    async def _keep_running(self, replica: Replica) -> None:
        backoff_seconds = 0
        while True:
            has_loaded, ending = await self._run_once(replica)
            if self.is_closing:
                return
            if has_loaded:
                level = logging.INFO if ending == CLEAN_EXIT else logging.WARNING
                log.log(level, "Replica %d %s, and is being restarted", replica.index, ending)
                backoff_seconds = 0
                continue
            if replica not in self._loaded or not self._any_is_serving():
                self.fatal_error = f"replica {replica.index} {ending} before it was ready"
                log.critical("The server stops, as %s", self.fatal_error)
                self._notify()
                return
            backoff_seconds = min(max(1, 2 * backoff_seconds), _MAX_BACKOFF_SECONDS)
            log.error(
                "Replica %d %s before it was ready; the next try is in %d s",
                replica.index,
                ending,
                backoff_seconds,
            )
            await anyio.sleep(backoff_seconds)

    async def _run_once(self, replica: Replica) -> tuple[bool, str]:
        """Run one process. Return whether it was ever ready, and how it has ended."""
        device = replica.config.settings.device
        lock = anyio.Semaphore(1) if device == "cpu" else self._gpu_locks[device]
        has_loaded = False

        def on_loaded() -> None:
            nonlocal has_loaded
            has_loaded = True
            lock.release()
            self._loaded.add(replica)
            self._notify()
            log.info("Replica %d is ready on %s, as process %s", replica.index, device, replica.pid)

        replica.set_state("loading")
        await lock.acquire()
        try:
            ending = await replica.run_process(on_loaded)
        finally:
            if not has_loaded:
                lock.release()
        return has_loaded, ending

    def _any_is_serving(self) -> bool:
        return any(replica.is_serving for replica in self.replicas)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
