"""Keeps hypercorn's listeners quiet and cheap while the process has no descriptor to spare.

Both event loops try again by themselves, and new clients wait in the backlog meanwhile. But trio
logs a traceback for each attempt, and asyncio one for each place in the backlog.
"""

import asyncio
import errno
import logging
import socket
from typing import Any

import hypercorn.asyncio
import hypercorn.asyncio.run
from hypercorn.asyncio.run import worker_serve
from hypercorn.config import Config, Sockets
from hypercorn.typing import AppWrapper

from frontends._server.throttle import ThrottledWarning

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_WARNING = ThrottledWarning()


def _report_shortage(error: object) -> bool:
    """Log the error if it is a lack of descriptors or memory, and return whether it is."""
    if not isinstance(error, OSError) or error.errno not in _SHORTAGES:
        return False
    message = f"New connections must wait: {error.strerror}"
    if error.errno == errno.EMFILE:
        message += "; raise the limit on open files (ulimit -n)"
    _WARNING.log(message)
    return True


class _Listener(socket.socket):
    """A listening socket that ends asyncio's round of accepts at its first shortage.

    asyncio would go on to fail once for each place in the backlog, and set a timer each time.
    """

    _just_failed = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._just_failed:
            self._just_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._just_failed = error.errno in _SHORTAGES
            raise


def _as_listeners(sockets: list[socket.socket]) -> list[socket.socket]:
    return [_Listener(fileno=each.detach()) for each in sockets]


def _filter_loop_errors(loop: asyncio.AbstractEventLoop) -> None:
    earlier_handler = loop.get_exception_handler()

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "socket" in context and _report_shortage(context.get("exception")):
            return
        if earlier_handler is None:
            loop.default_exception_handler(context)
        else:
            earlier_handler(loop, context)

    loop.set_exception_handler(handle)


async def _serve_on_asyncio(
    app: AppWrapper, config: Config, *, sockets: Sockets | None = None, **options: Any
) -> None:
    _filter_loop_errors(asyncio.get_running_loop())
    given = sockets or config.create_sockets()
    listeners = Sockets(
        secure_sockets=_as_listeners(given.secure_sockets),
        insecure_sockets=_as_listeners(given.insecure_sockets),
        quic_sockets=given.quic_sockets,
    )
    await worker_serve(app, config, sockets=listeners, **options)


def _filter_trio_record(record: logging.LogRecord) -> bool:
    return not record.exc_info or not _report_shortage(record.exc_info[1])


def take_over_accepting() -> None:
    """Put this into effect for the workers that start from now on."""
    for module in (hypercorn.asyncio, hypercorn.asyncio.run):
        module.worker_serve = _serve_on_asyncio  # type: ignore[attr-defined]
    logging.getLogger("trio.serve_listeners").addFilter(_filter_trio_record)
