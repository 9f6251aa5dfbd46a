"""The program of every rank but 0, which runs the leader's steps and encodes tiles between them.

It is a process of its own, whose main thread launches the steps. Background threads receive the
commands, send the embeddings, keep the heartbeat and watch standard input. When one of them loses
its peer, it ends the process. Whatever needs torch is imported late, for the reason in `main`.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NoReturn

import msgspec

from engine._api.errors import InvalidRequestError, StartupError, summarise
from engine._runner.importing import importing
from engine._runner.ranks.processes import Order, settings_for_rank

if TYPE_CHECKING:
    from engine._models.loader import Model
    from engine._models.towers.tiles import Tensors
    from engine._ops.device import DeviceOps
    from engine._runner.protocol import Runner, TileResults
    from engine._runner.ranks.channel import Channel, Outbox
    from engine._runner.ranks.links import Links
    from engine._runner.ranks.messages import Command

_PROGRESS_SECONDS = 1  # A tower that is advancing tells the leader so this often.
_POLL_SECONDS = 0.0002
_STOP_GRACE_SECONDS = 0.5


def _exit_after(work: Callable[[], object]) -> None:
    """Start a thread for work that lasts as long as rank 0, and end the process when it stops."""

    def run() -> NoReturn:
        with suppress(RuntimeError):
            work()
        # Rank 0 may have sent `Stop` before it went. Another thread then exits with success first.
        time.sleep(_STOP_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _receive_commands(channel: "Channel", inbox: "SimpleQueue[tuple[Command, Tensors]]") -> None:
    """Pass the leader's commands to the main thread. `Stop` ends the process at once."""
    from engine._runner.ranks.messages import Command, Stop

    while True:
        command, tensors = channel.receive(0, Command)
        if isinstance(command, Stop):
            os._exit(0)
        inbox.put((command, tensors))


def _serve(runner: "Runner", links: "Links", media_width: int) -> NoReturn:
    """Take turns between the leader's commands and slices of the towers, on this thread."""
    from engine._runner.ranks.channel import Outbox
    from engine._runner.ranks.messages import AddAdapter, Cancel, Encode, RemoveAdapter, RunStep

    inbox = SimpleQueue["tuple[Command, Tensors]"]()
    _exit_after(partial(_receive_commands, links.step_channel, inbox))
    _exit_after(partial(_receive_commands, links.tile_channel, inbox))
    outbox = Outbox(links.tile_channel, 0)
    _exit_after(outbox.run)

    encoder = runner.encoder
    poll_delay = 0.0
    reported_at = time.monotonic()
    while True:
        timeout = poll_delay if encoder.pending() else None
        with suppress(Empty):
            command, tensors = inbox.get(timeout=timeout)
            match command:
                case RunStep():
                    runner.execute(command.to_step(media_width))
                case Encode():
                    encoder.submit(command.to_tiles(tensors))
                case Cancel():
                    encoder.cancel(command.mm_hash)
                case AddAdapter():
                    with suppress(MemoryError):  # The leader gets the same error.
                        runner.add_adapter(command.number, command.to_weights(tensors))
                case RemoveAdapter():
                    runner.remove_adapter(command.number)
        if not encoder.pending():
            continue
        results = encoder.poll()
        if results is None:  # The encoder is waiting for the device.
            poll_delay = _POLL_SECONDS
            continue
        poll_delay = 0
        if results or time.monotonic() > reported_at + _PROGRESS_SECONDS:
            _report_results(outbox, results)
            reported_at = time.monotonic()


def _report_results(outbox: "Outbox", results: "TileResults") -> None:
    """Queue the finished tiles' embeddings and errors for the leader."""
    from engine._runner.ranks.messages import EncodeResult

    errors = {}
    embeddings = {}
    for mm_hash, result in results.items():
        if isinstance(result, Exception):
            is_invalid_request = isinstance(result, InvalidRequestError)
            errors[mm_hash] = (is_invalid_request, str(result))
        else:
            embeddings[mm_hash] = result[:]
    outbox.put(EncodeResult(errors), embeddings)


def _report_failure(error: Exception, order: Order, links: "Links") -> None:
    """Tell the leader about the error that is being handled, and print it where that helps."""
    if isinstance(error, StartupError):
        message = str(error)
        if order.settings.node_rank:  # Nobody else would print it on this machine.
            print(f"foveal: {message}", file=sys.stderr)
    else:
        message = summarise(error)
        traceback.print_exc()
    with suppress(RuntimeError):
        links.report_failure(message)


def main() -> NoReturn:
    """Read the `Order` from standard input, load this rank's shard, and serve the leader."""
    # systemd and Slurm signal every process of a service, and rank 0 needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    _exit_after(sys.stdin.buffer.read)
    # Importing torch takes seconds, in which the parent may go, so standard input is watched first.
    with importing(order.settings):
        from engine._ops.fastest import device_of
        from engine._ops.ranks import Ranks
        from engine._runner.ranks.links import Links
        from engine._runner.startup import open_runner

    links = Links(order.settings, order.rank, order.port)

    def connect(model: "Model", ops: "DeviceOps") -> None:
        start_heartbeat = partial(_exit_after, links.run_heartbeat)
        links.connect(model, ops, check_stopping=lambda: None, start_heartbeat=start_heartbeat)

    try:
        settings = msgspec.structs.replace(order.settings, device=device_of(order.settings))
        with open_runner(
            settings_for_rank(settings, order.rank),
            num_threads=order.threads,
            count_busy_workers=lambda: 0,
            check_stopping=lambda: None,
            ranks=Ranks(order.rank, links.num_ranks),
            connect=connect,
        ) as (runner, model, _):
            _serve(runner, links, model.family.embedding_width)
    except Exception as error:
        _report_failure(error, order, links)
    os._exit(1)  # Threads that wait for other ranks would hold up a normal exit.


if __name__ == "__main__":
    main()
