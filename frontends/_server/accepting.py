"""Keeps hypercorn's listeners quiet and cheap while the process is out of file descriptors.

Both event loops retry by themselves, and new clients wait in the backlog meanwhile. But trio logs a
traceback for each attempt, and asyncio one for each slot of the backlog. The replacements here run
on the event loop of each hypercorn worker.
"""

import asyncio
import errno
import logging
import socket
from typing import Any

import hypercorn.asyncio
import hypercorn.asyncio.run
import hypercorn.trio.run
from hypercorn.asyncio.run import worker_serve
from hypercorn.config import Config, Sockets
from hypercorn.trio.run import worker_serve as trio_worker_serve
from hypercorn.typing import AppWrapper

from frontends._server.throttle import ThrottledWarning

_SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_WARNING = ThrottledWarning()


def _report_shortage(error: object) -> bool:
    """Log the error if it is a lack of descriptors or memory, and return whether it is."""
    if not isinstance(error, OSError) or error.errno not in _SHORTAGE_ERRNOS:
        return False
    message = f"New connections must wait: {error.strerror}"
    if error.errno == errno.EMFILE:
        message += "; raise the limit on open files (ulimit -n)"
    _WARNING.log(message)
    return True


class _Listener(socket.socket):
    """This listening socket ends asyncio's round of accepts at the first shortage.

    asyncio would go on to fail once for each slot of the backlog, and set a timer each time.
    """

    _just_failed = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._just_failed:
            self._just_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._just_failed = error.errno in _SHORTAGE_ERRNOS
            raise


def _as_listeners(sockets: list[socket.socket]) -> list[socket.socket]:
    return [_Listener(fileno=sock.detach()) for sock in sockets]


def _filter_loop_errors(loop: asyncio.AbstractEventLoop) -> None:
    """Make the loop log a failed accept as a throttled warning, and other errors as before."""
    previous_handler = loop.get_exception_handler()

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "socket" in context and _report_shortage(context.get("exception")):
            return
        if previous_handler is None:
            loop.default_exception_handler(context)
        else:
            previous_handler(loop, context)

    loop.set_exception_handler(handle)


async def _serve_on_asyncio(
    app: AppWrapper, config: Config, *, sockets: Sockets | None = None, **options: Any
) -> None:
    """Run hypercorn's asyncio worker with our listeners and our exception handler."""
    _warn_of_workers(config)
    _filter_loop_errors(asyncio.get_running_loop())
    sockets = sockets or config.create_sockets()
    listeners = Sockets(
        secure_sockets=_as_listeners(sockets.secure_sockets),
        insecure_sockets=_as_listeners(sockets.insecure_sockets),
        quic_sockets=sockets.quic_sockets,
    )
    await worker_serve(app, config, sockets=listeners, **options)


async def _serve_on_trio(app: AppWrapper, config: Config, **options: Any) -> None:
    _warn_of_workers(config)
    await trio_worker_serve(app, config, **options)


def _warn_of_workers(config: Config) -> None:
    """Warn if several workers accept from one listener, as no request then chooses its engine."""
    if config.workers > 1:
        logging.getLogger("foveal").warning(
            "Each of hypercorn's %d workers has its own engine, caches, metrics and stored "
            "responses, and all use the same device. Use `foveal serve --data-parallel-size %d`",
            config.workers,
            config.workers,
        )


def _filter_trio_record(record: logging.LogRecord) -> bool:
    """Return whether to keep trio's record. A shortage is logged as a throttled warning instead."""
    if not record.exc_info:
        return True
    _, error, _ = record.exc_info
    return not _report_shortage(error)


def take_over_accepting() -> None:
    """Install the quiet listeners in the hypercorn workers that start from now on."""
    for module in (hypercorn.asyncio, hypercorn.asyncio.run):
        module.worker_serve = _serve_on_asyncio  # type: ignore[attr-defined]
    hypercorn.trio.run.worker_serve = _serve_on_trio
    logging.getLogger("trio.serve_listeners").addFilter(_filter_trio_record)
