"""Connects the ranks through `torch.distributed`, and notices when one of them is lost.

The ranks meet in a key-value store that rank 0 serves. While a follower loads, a background thread
raises its *pulse*, a counter in that store. Once all have loaded, they make their process groups.
From then on a background thread of each rank joins the *heartbeat*, an all-reduce twice a second.

The rest runs on the scheduler thread of rank 0, and on the main thread of a follower.
"""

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
_NO_TIMEOUT = timedelta(days=3650)  # It is the heartbeat that notices a rank that is gone.
_BEAT_SECONDS = 0.5
_POLL_SECONDS = 0.05
_SILENT_SECONDS = 120  # A pulse may pause this long, as a call in loading can hold up all threads.
# Without these, torch's watchdog would abort the process at an error, before any request is told.
_NO_ABORT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


class Links:
    """One rank's connections to the others.

    Rank 0 listens on `master_addr`, or without one, on a free port of the loopback interface.
    A follower is given that `port`.
    """

    # `connect` makes these. Tiles have their own channel, so a large one does not delay a step.
    step_channel: Channel
    tile_channel: Channel

    def __init__(self, settings: Settings, rank: int, port: int = 0) -> None:
        self._settings = settings
        self.rank = rank
        self.num_ranks = settings.tensor_parallel_size
        self._host = settings.master_addr or _LOOPBACK
        self.port = port
        store_options: dict[str, Any] = {
            "timeout": timedelta(minutes=30),
            "wait_for_workers": False,
        }
        if rank == 0:
            listener = self._listen()
            self.port = listener.getsockname()[1]
            store_options["is_master"] = True
            store_options["master_listen_fd"] = listener.detach()
        self._store = distributed.TCPStore(self._host, self.port, **store_options)
        self._nccl_group: Any = None
        self._abort_thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._stop_pulse = threading.Event()
        # This has each rank's last pulse count, and the time at which that count was first seen.
        self._last_pulses: dict[int, tuple[int, float]] = {}
        if rank != 0:
            threading.Thread(target=self._run_pulse, name="foveal-ranks", daemon=True).start()

    def _listen(self) -> socket.socket:
        """Open the store's socket. One that torch opened would listen on every address."""
        port = self._settings.master_port if self._settings.master_addr else 0
        address = (self._host, port)
        try:
            return socket.create_server(address)
        except OSError as error:
            raise StartupError(f"master_addr: cannot listen on {address}: {error}") from None

    def _run_pulse(self) -> None:
        """Show that this rank is alive while it loads, as a killed rank reports nothing."""
        with suppress(RuntimeError):
            self._store.add(f"pulse {self.rank}", 1)
            while not self._stop_pulse.wait(_BEAT_SECONDS):
                self._store.add(f"pulse {self.rank}", 1)

    def _check_pulse(self, rank: int) -> None:
        """Raise if a rank's pulse has stopped. A rank without any pulse is yet to be started."""
        count = self._store.add(f"pulse {rank}", 0)
        now = time.monotonic()
        last_count, last_changed_at = self._last_pulses.setdefault(rank, (count, now))
        if count != last_count:
            self._last_pulses[rank] = (count, now)
        elif count > 0 and now > last_changed_at + _SILENT_SECONDS:
            raise StartupError(f"tensor_parallel_size: rank {rank} died or hung while loading")

    def report_failure(self, message: str) -> None:
        """Leave the reason for this rank's failure in the store, for the other ranks to raise."""
        self._store.set("failure", f"{message} (on rank {self.rank})")

    def raise_reported_failure(self) -> None:
        """Raise a `StartupError` if any rank has reported a failure."""
        if self._store.check(["failure"]):
            raise StartupError(self._store.get("failure").decode())

    def connect(
        self,
        model: Model,
        ops: DeviceOps,
        check_stopping: Callable[[], None],
        start_heartbeat: Callable[[], None],
    ) -> None:
        """Wait until the other ranks have loaded too, check that all agree, and make the groups.

        `check_stopping` is called meanwhile, and may raise. `start_heartbeat` must start a thread
        that calls `run_heartbeat`. It is called before NCCL takes its seconds to connect.
        """
        description = describe(self._settings, self.rank, model, check_stopping)
        self._store.set(f"loaded {self.rank}", msgspec.json.encode(description).decode())
        self._stop_pulse.set()
        check_agreement(self._wait_for_descriptions(check_stopping))

        interface = self._find_interface()
        variables = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, **_NO_ABORT}
        with _environment_defaults(variables):
            self._make_groups(ops, start_heartbeat)

    def _wait_for_descriptions(self, check_stopping: Callable[[], None]) -> list[Any]:
        """Return every rank's description, which it puts in the store once it has loaded."""
        ranks = range(self.num_ranks)
        while True:
            loading_ranks = [rank for rank in ranks if not self._store.check([f"loaded {rank}"])]
            if not loading_ranks:
                return [msgspec.json.decode(self._store.get(f"loaded {rank}")) for rank in ranks]
            self.raise_reported_failure()
            for rank in loading_ranks:
                self._check_pulse(rank)
            check_stopping()
            time.sleep(_POLL_SECONDS)

    def _make_groups(self, ops: DeviceOps, start_heartbeat: Callable[[], None]) -> None:
        gloo = distributed.ProcessGroupGloo
        heartbeat_timeout = timedelta(seconds=self._settings.stall_timeout / 2)
        self._heartbeat_group = self._new_group("beats", gloo, heartbeat_timeout)
        start_heartbeat()
        self.step_channel = Channel(self._new_group("steps", gloo))
        self.tile_channel = Channel(self._new_group("tiles", gloo))
        host_group = self._new_group("host", gloo)
        if ops.device.type != "cuda":
            ops.ranks.connect(host_group, device_group=host_group)
            return
        self._nccl_group = self._new_group("device", distributed.ProcessGroupNCCL)
        ops.ranks.connect(host_group, device_group=self._nccl_group)
        ops.ranks.all_reduce(torch.zeros(1, device=ops.device))  # NCCL connects on its first use.

    def _new_group(self, name: str, group_type: Any, timeout: timedelta = _NO_TIMEOUT) -> Any:
        store = distributed.PrefixStore(name, self._store)
        return group_type(store, self.rank, self.num_ranks, timeout)

    def _find_interface(self) -> str | None:
        """Return the name of the network interface through which this machine reaches rank 0."""
        with closing(socket.socket(type=socket.SOCK_DGRAM)) as udp_socket:
            udp_socket.connect((self._host, self.port))  # This picks a route, and sends nothing.
            local_address = udp_socket.getsockname()[0]
        if ip_address(local_address).is_loopback:
            local_address = _LOOPBACK
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == local_address for entry in entries):
                return name
        return None

    def run_heartbeat(self, check_stopping: Callable[[], None] = lambda: None) -> bool:
        """Keep the heartbeat. Return True once a rank is dead or silent, or False after `close`."""
        try:
            while not self._closing.wait(_BEAT_SECONDS):
                check_stopping()
                self._heartbeat_group.allreduce([torch.zeros(1)]).wait()
        except RuntimeError:
            return not self._closing.is_set()
        return False

    def close(self) -> None:
        """Stop the heartbeat, and abort NCCL to free a thread that waits for another rank's GPU.

        Any thread may call this.
        """
        self._closing.set()
        self._stop_pulse.set()
        nccl_group = self._nccl_group
        if nccl_group is None:
            return
        self._nccl_group = None
        # An abort returns only once the graphs that hold its collectives are gone, and the caller
        # may be the thread that has yet to let go of them.
        abort_thread = threading.Thread(target=nccl_group.abort, name="foveal-ranks", daemon=True)
        abort_thread.start()
        self._abort_thread = abort_thread

    def join(self, timeout: float) -> None:
        """Wait for NCCL to give back its memory. Close these links and the runner first."""
        if self._abort_thread is not None:
            self._abort_thread.join(timeout)


@contextmanager
def _environment_defaults(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set the variables that are unset, for the block. Gloo and NCCL have no other public way."""
    added = {name: value for name, value in variables.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
