"""How ranks find one another, and their groups of `torch.distributed`."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import msgspec
import psutil
import torch
from torch import distributed

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.loader import Model
from engine._ops.device import DeviceOps
from engine._runner.ranks.agreement import check_agreement, describe
from engine._runner.ranks.channel import Channel

_LOOPBACK = "127.0.0.1"
_EVER = timedelta(days=3650)  # the heartbeat notices a rank that is gone
_BEAT_SECONDS, _POLL_SECONDS = 0.5, 0.05
_SILENT_SECONDS = 120  # while loading, when one call may hold up a rank's threads for long
# Or torch's watchdog would abort the process at an error, before any request had been told.
_NO_ABORT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


class Links:
    """Rank 0 listens on `master_addr`, or without one, on a free port of the loopback."""

    def __init__(self, settings: Settings, rank: int, port: int = 0) -> None:
        self._settings, self.rank, self.size = settings, rank, settings.tensor_parallel_size
        self._host = settings.master_addr or _LOOPBACK
        options: dict[str, Any] = {"timeout": timedelta(minutes=30), "wait_for_workers": False}
        if rank == 0:  # on a socket of our own, as torch's would listen on every address
            address = (self._host, settings.master_port if settings.master_addr else 0)
            try:
                listener = socket.create_server(address)
            except OSError as error:
                raise StartupError(f"master_addr: cannot listen on {address}: {error}") from None
            port = listener.getsockname()[1]
            options |= {"is_master": True, "master_listen_fd": listener.detach()}
        self.port, self._store = port, distributed.TCPStore(self._host, port, **options)
        self._nccl: Any = None
        self._aborting: threading.Thread | None = None
        self._closing, self._pulse_ends = threading.Event(), threading.Event()
        self._pulses: dict[int, tuple[int, float]] = {}  # each rank's count, and when it changed
        if rank:
            threading.Thread(target=self._pulse, name="foveal-ranks", daemon=True).start()

    def _pulse(self) -> None:
        """There is no heartbeat until all have loaded, and a killed rank reports nothing."""
        with suppress(RuntimeError):
            self._store.add(f"pulse {self.rank}", 1)
            while not self._pulse_ends.wait(_BEAT_SECONDS):
                self._store.add(f"pulse {self.rank}", 1)

    def _expect_pulse(self, rank: int) -> None:
        """One that has had none is yet to be started."""
        count, now = self._store.add(f"pulse {rank}", 0), time.monotonic()
        before, since = self._pulses.setdefault(rank, (count, now))
        if count != before:
            self._pulses[rank] = count, now
        elif count and now > since + _SILENT_SECONDS:
            raise StartupError(f"tensor_parallel_size: rank {rank} died or hung while loading")

    def report(self, failure: str) -> None:
        self._store.set("failure", f"{failure} (on rank {self.rank})")

    def check(self) -> None:
        if self._store.check(["failure"]):
            raise StartupError(self._store.get("failure").decode())

    def connect(
        self, model: Model, ops: DeviceOps, tick: Callable[[], None], watch: Callable[[], None]
    ) -> None:
        """Once this rank has loaded. It waits for the others, and calls `tick` meanwhile.

        `watch` starts a thread that runs `beat`, before NCCL takes its seconds to connect.
        """
        own = describe(self._settings, self.rank, model, tick)
        self._store.set(f"loaded {self.rank}", msgspec.json.encode(own).decode())
        self._pulse_ends.set()
        keys = [f"loaded {rank}" for rank in range(self.size)]
        while loading := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
            self.check()
            for rank in loading:
                self._expect_pulse(rank)
            tick()
            time.sleep(_POLL_SECONDS)
        check_agreement([msgspec.json.decode(self._store.get(key)) for key in keys])

        def group(name: str, kind: Any = distributed.ProcessGroupGloo, timeout: Any = _EVER) -> Any:
            return kind(distributed.PrefixStore(name, self._store), self.rank, self.size, timeout)

        interface = self._interface()
        interfaces = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        with _variables(interfaces | _NO_ABORT):
            self._beats = group(
                "beats", timeout=timedelta(seconds=self._settings.stall_timeout / 2)
            )
            watch()
            self.steps, self.tiles = Channel(group("steps")), Channel(group("tiles"))
            host_group = group("host")
            if ops.device.type != "cuda":
                ops.ranks.connect(host_group, device_group=host_group)
            else:
                self._nccl = group("device", distributed.ProcessGroupNCCL)
                ops.ranks.connect(host_group, device_group=self._nccl)
                ops.ranks.all_reduce(torch.zeros(1, device=ops.device))  # which connects

    def _interface(self) -> str | None:
        """The one through which this machine reaches rank 0."""
        with closing(socket.socket(type=socket.SOCK_DGRAM)) as query:
            query.connect((self._host, self.port))  # sends nothing
            own = query.getsockname()[0]
        own = _LOOPBACK if ip_address(own).is_loopback else own
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, all_ in interfaces if own in [a.address for a in all_]), None)

    def beat(self, tick: Callable[[], None] = lambda: None) -> bool:
        """Blocks until `close`, and gives False; or until a rank is dead or silent, and True."""
        try:
            while not self._closing.wait(_BEAT_SECONDS):
                tick()
                self._beats.allreduce([torch.zeros(1)]).wait()
        except RuntimeError:
            return not self._closing.is_set()
        return False

    def close(self) -> None:
        """From any thread. It also frees one that waits for another rank's GPU."""
        self._closing.set()
        self._pulse_ends.set()
        if (nccl := self._nccl) is not None:
            self._nccl = None
            # An abort returns only once the graphs that hold its collectives are gone, and the
            # caller may be the thread that has yet to let go of them.
            aborting = threading.Thread(target=nccl.abort, name="foveal-ranks", daemon=True)
            aborting.start()
            self._aborting = aborting

    def join(self, seconds: float) -> None:
        """After `close`, and after the runner's: NCCL then gives back its memory."""
        if self._aborting:
            self._aborting.join(seconds)


@contextmanager
def _variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Only those that are not set. These libraries take them in no other public way."""
    ours = {name: value for name, value in values.items() if value and name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
