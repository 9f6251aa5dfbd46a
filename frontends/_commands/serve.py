"""Implements `foveal serve`, which runs hypercorn on this process's event loop.

The server drains on a signal, and stops on a fatal error.
"""

import asyncio
import logging
import os
import signal
import ssl
from collections.abc import AsyncIterator
from typing import Any, cast

import anyio
import hypercorn.asyncio
import msgspec
from hypercorn.config import Config

from engine import Engine, StartupError
from frontends._app import grpc_server
from frontends._server.listener import listen
from frontends._server.tracing.startup import check_tracing
from frontends.asgi import create_app

log = logging.getLogger("foveal")


class ListenOptions(msgspec.Struct, frozen=True):
    """Holds the flags that say how to listen. They are no settings, as hypercorn has its own."""

    host: str
    port: int
    root_path: str
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_ca_certs: str | None
    ssl_cert_reqs: int
    ssl_ciphers: str | None


def _configure_tls(config: Config, options: ListenOptions) -> None:
    """Set up TLS, if it is asked for.

    The files are read now, as hypercorn would only fail on them while the model loads.
    """
    if options.ssl_certfile is None:
        if (
            options.ssl_keyfile
            or options.ssl_ca_certs
            or options.ssl_cert_reqs
            or options.ssl_ciphers
        ):
            raise StartupError("ssl_certfile: the other --ssl flags need it")
        return
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise StartupError("ssl_ca_certs: it is needed to check clients' certificates")
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        path = getattr(options, name)
        if path is not None and not os.access(path, os.R_OK):
            # The value is not quoted, as it may be the key itself in place of its path.
            raise StartupError(f"{name}: there is no such file, or it cannot be read")
    config.certfile = options.ssl_certfile
    config.keyfile = options.ssl_keyfile or options.ssl_certfile
    config.ca_certs = options.ssl_ca_certs
    config.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    config.ciphers = options.ssl_ciphers or config.ciphers
    config.keyfile_password = ""  # Otherwise OpenSSL would wait for one from the terminal.
    config.ssl_handshake_timeout = 10
    try:
        config.create_ssl_context()
    except OSError as error:
        raise StartupError(
            f"ssl_certfile: TLS needs a PEM certificate and its key, with no password ({error})"
        ) from None


def _log_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Keep asyncio from logging each open connection that hypercorn cancels at shutdown."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


def _hypercorn_config(options: ListenOptions) -> Config:
    """Return hypercorn's configuration, with its port already bound."""
    config = Config()
    _configure_tls(config, options)
    # The port is bound before the model loads, so that one in use is reported at once.
    listener = listen(options.host, options.port)
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = 4096  # At the default of 100, a burst of connections waits a second.
    config.keep_alive_timeout = 10  # This is longer than OpenAI's client keeps an idle connection.
    config.keep_alive_max_requests = 2**62  # On HTTP/2, the limit would cut running streams off.
    config.errorlog = log
    config.root_path = f"/{options.root_path.strip('/')}"
    return config


async def serve(engine: Engine, options: ListenOptions) -> None:
    """Serve until the engine fails or a signal has drained it. A second signal exits at once."""
    asyncio.get_running_loop().set_exception_handler(_log_unless_cancelled)
    config = _hypercorn_config(options)
    grpc_server.check(engine.settings)
    check_tracing(engine.settings)
    if config.ssl_enabled and engine.settings.grpc_port:
        log.warning("TLS covers the HTTP port only, and not grpc_port")
    stopped = anyio.Event()

    async def drain() -> None:
        # The engine drains before hypercorn stops. hypercorn closes its listeners first, so
        # health checks would fail instead of saying why.
        await engine.drain()
        stopped.set()

    async def watch_signals(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        log.info("Finishing running requests; signal again to stop at once")
        tasks.start_soon(drain)
        await anext(signals)
        # An orderly end would wait for stalled clients, a download or a hung device.
        log.info("Stopping at once")
        os._exit(1 if engine.engine_dead else 0)

    async def run_hypercorn() -> None:
        app = cast(Any, create_app(engine, stopped.set))
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=stopped.wait, mode="asgi")
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_signals, signals)
            # hypercorn needs a task of its own. On Python 3.11 it leaves its task marked as
            # cancelled, and anyio would take the end of this group for a cancellation from outside.
            tasks.start_soon(run_hypercorn)
