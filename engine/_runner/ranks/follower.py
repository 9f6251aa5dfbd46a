"""The program of every rank but 0: it replays that one's steps, and encodes tiles between them."""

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
from engine._runner.ranks.processes import Order, for_rank

if TYPE_CHECKING:
    from engine._models.loader import Model
    from engine._models.towers.tiles import Tensors
    from engine._ops.device import DeviceOps
    from engine._runner.encoder import Results
    from engine._runner.protocol import Runner
    from engine._runner.ranks.channel import Channel, Outbox
    from engine._runner.ranks.links import Links
    from engine._runner.ranks.messages import Command

_PROGRESS_SECONDS, _POLL_SECONDS = 1, 0.0002


def _leave_after(wait: Callable[[], object]) -> None:
    """Rank 0 is gone if that returns. Its last word may have been to stop, which is no failure."""

    def run() -> NoReturn:
        with suppress(RuntimeError):
            wait()
        time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _receive(channel: "Channel", inbox: "SimpleQueue[tuple[Command, Tensors]]") -> None:
    from engine._runner.ranks.messages import Command, Stop

    while True:
        command, tensors = channel.receive(0, Command)
        if isinstance(command, Stop):
            os._exit(0)
        inbox.put((command, tensors))


def _serve(runner: "Runner", links: "Links", media_width: int) -> NoReturn:
    """Launch steps on this thread. Others receive them, and send the embeddings."""
    from engine._runner.ranks.channel import Outbox
    from engine._runner.ranks.messages import Cancel, Encode, RunStep

    inbox = SimpleQueue["tuple[Command, Tensors]"]()
    for channel in (links.steps, links.tiles):
        _leave_after(partial(_receive, channel, inbox))
    outbox = Outbox(links.tiles, 0)
    _leave_after(outbox.run)
    encoder = runner.encoder
    wait = 0.0
    reported_at = time.monotonic()
    while True:
        with suppress(Empty):
            match inbox.get(timeout=wait if encoder.pending() else None):
                case RunStep() as step, _:
                    runner.execute(step.step(media_width))
                case Encode() as encode, tensors:
                    encoder.submit(encode.unpacked(tensors))
                case Cancel(key), _:
                    encoder.cancel(key)
        if not encoder.pending():
            continue
        results = encoder.poll()
        wait = _POLL_SECONDS if results is None else 0
        if results or (results is not None and time.monotonic() > reported_at + _PROGRESS_SECONDS):
            _report(outbox, results)
            reported_at = time.monotonic()


def _report(outbox: "Outbox", results: "Results") -> None:
    from engine._runner.ranks.messages import EncodeResult

    done = EncodeResult()
    embeddings = {}
    for key, result in results.items():
        if isinstance(result, Exception):
            done.errors[key] = isinstance(result, InvalidRequestError), str(result)
        else:
            embeddings[key] = result[:]
    outbox.put(done, embeddings)


def main() -> NoReturn:
    # systemd and Slurm signal every process of a service, and rank 0 needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    _leave_after(sys.stdin.buffer.read)
    # Only now, as importing torch takes seconds, in which the parent may go.
    with importing(order.settings):
        from engine._ops.fastest import device_of
        from engine._ops.ranks import Ranks
        from engine._runner.ranks.links import Links
        from engine._runner.startup import open_runner

    links = Links(order.settings, order.rank, order.port)

    def connect(model: "Model", ops: "DeviceOps") -> None:
        links.connect(model, ops, lambda: None, partial(_leave_after, links.beat))

    try:
        settings = msgspec.structs.replace(order.settings, device=device_of(order.settings))
        given = (for_rank(settings, order.rank), order.threads, lambda: 0, lambda: None)
        with open_runner(*given, Ranks(order.rank, links.size), connect) as (runner, model, _):
            _serve(runner, links, model.family.embedding_width)
    except Exception as error:
        if not isinstance(error, StartupError):
            traceback.print_exc()
        elif order.settings.node_rank:  # where nobody else would say it
            print(f"foveal: {error}", file=sys.stderr)
        with suppress(RuntimeError):
            links.report(str(error) if isinstance(error, StartupError) else summarise(error))
    os._exit(1)  # threads that wait for other ranks would hold up a normal exit


if __name__ == "__main__":
    main()
