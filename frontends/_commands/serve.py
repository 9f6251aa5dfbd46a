"""Runs hypercorn in this process, set up to drain on a signal and to stop on a fatal error."""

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
from frontends.asgi import create_app

log = logging.getLogger("foveal")


class Listening(msgspec.Struct, frozen=True):
    """The flags that are no settings, as bare hypercorn has its own."""

    host: str
    port: int
    root_path: str
    ssl_certfile: str | None
    ssl_keyfile: str | None
    ssl_ca_certs: str | None
    ssl_cert_reqs: int
    ssl_ciphers: str | None


def _use_tls(config: Config, given: Listening) -> None:
    """Reads the files now, as hypercorn would fail on them while the model loads."""
    if given.ssl_certfile is None:
        if given.ssl_keyfile or given.ssl_ca_certs or given.ssl_cert_reqs or given.ssl_ciphers:
            raise StartupError("ssl_certfile: the other --ssl flags need it")
        return
    if given.ssl_cert_reqs and not given.ssl_ca_certs:
        raise StartupError("ssl_ca_certs: it is needed to check clients' certificates")
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if (path := getattr(given, name)) is not None and not os.access(path, os.R_OK):
            # Not quoted, as it may be the key itself in place of its path.
            raise StartupError(f"{name}: there is no such file, or it cannot be read")
    config.certfile, config.keyfile = given.ssl_certfile, given.ssl_keyfile or given.ssl_certfile
    config.ca_certs, config.verify_mode = given.ssl_ca_certs, ssl.VerifyMode(given.ssl_cert_reqs)
    config.ciphers = given.ssl_ciphers or config.ciphers
    config.keyfile_password = ""  # or OpenSSL would wait for one from the terminal
    config.ssl_handshake_timeout = 10
    try:
        config.create_ssl_context()
    except OSError as error:
        raise StartupError(
            f"ssl_certfile: TLS needs a PEM certificate and its key, with no password ({error})"
        ) from None


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # At shutdown hypercorn cancels connections that are still open, and asyncio logs each.
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def serve(engine: Engine, given: Listening) -> None:
    asyncio.get_running_loop().set_exception_handler(_report)
    config = Config()
    _use_tls(config, given)
    # Before the model loads, so that a port in use is reported at once.
    config.bind = [f"fd://{listen(given.host, given.port).detach()}"]
    grpc_server.check(engine.settings)
    config.backlog = 4096  # at the default of 100, a burst of connects waits a second
    # Longer than OpenAI's client keeps an idle connection.
    config.keep_alive_timeout = 10
    config.keep_alive_max_requests = 2**62  # on HTTP/2 the limit would cut running streams off
    config.errorlog = log
    config.root_path = f"/{given.root_path.strip('/')}"
    if config.ssl_enabled and engine.settings.grpc_port:
        log.warning("TLS covers the HTTP port only, and not grpc_port")
    stopped = anyio.Event()

    async def drain() -> None:
        # hypercorn closes its listeners first, so health checks would fail instead of saying why.
        await engine.drain()
        stopped.set()

    async def watch(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        log.info("Finishing running requests; signal again to stop at once")
        tasks.start_soon(drain)
        await anext(signals)
        # An orderly end would wait for stalled clients, a download or a hung device.
        log.info("Stopping at once")
        os._exit(int(engine.engine_dead))

    async def run() -> None:
        app = cast(Any, create_app(engine, stopped.set))
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=stopped.wait, mode="asgi")
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, signals)
            # In a task of its own: on Python 3.11 hypercorn leaves its task marked as cancelled,
            # and anyio would then take the end of this group for a cancellation from outside.
            tasks.start_soon(run)
