"""The program that each replica of `foveal serve --data-parallel-size` runs.

It is a whole server, on a Unix socket. It ends when its standard input does, so it cannot outlive
its parent.
"""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec

from engine import Engine
from frontends._app.http_app import build_http_app
from frontends._app.lifespan import Lifespan
from frontends._app.listening import replica_config
from frontends._app.running import run_server
from frontends._commands.flags.advice import advising_in_log
from frontends._replicas.order import Order
from frontends._replicas.storage import open_replica_storages
from frontends._server.logs import log_to_stderr


def _die_with_parent(socket_path: Path) -> None:
    """Wait in a thread for the parent's end, and then kill this process and those it started."""
    sys.stdin.buffer.read()
    with suppress(OSError):
        socket_path.unlink(missing_ok=True)
        socket_path.parent.rmdir()  # This succeeds for the last replica.
    os.killpg(0, signal.SIGKILL)


async def _serve(engine: Engine, order: Order) -> None:
    stopped = anyio.Event()
    http_app = build_http_app(checks_origins=False)
    app = Lifespan(http_app, engine, stopped.set, partial(open_replica_storages, order))
    config = replica_config(order.socket_path, order.root_path)
    # A service manager signals every process, and the parent's signal is then a second one.
    await run_server(app, config, stopped, engine.drain, exit_code=None)


def main() -> None:
    """Serve as the order on standard input says, until a signal has drained the engine."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # One that is sent to all is for the parent.
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    threading.Thread(target=_die_with_parent, args=[Path(order.socket_path)], daemon=True).start()
    log_to_stderr(order.settings, replica=order.index)
    engine = Engine(**msgspec.structs.asdict(order.settings))
    exit_code = 1
    try:
        with advising_in_log(order.flags):
            anyio.run(_serve, engine, order)
        exit_code = 1 if engine.engine_dead else 0
    except Exception:
        logging.getLogger("foveal").exception("The replica has failed")
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
