"""The program that each replica of `foveal serve --data-parallel-size` runs.

It is a whole server, on a Unix socket. It ends when its standard input does, so it cannot outlive
its parent.
"""

import ctypes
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
from frontends._app.listening import socket_config
from frontends._app.running import run_server
from frontends._commands.flags.advice import advising_in_log
from frontends._replicas.config import ReplicaConfig
from frontends._replicas.storage import open_replica_storages
from frontends._server.logs import log_to_stderr

_PR_SET_PDEATHSIG = 1


def _die_with_parent(socket_path: Path) -> None:
    """Wait in a thread for the parent's end, and then kill this process and those it started."""
    sys.stdin.buffer.read()
    with suppress(OSError):
        socket_path.unlink(missing_ok=True)
        socket_path.parent.rmdir()  # This succeeds for the last replica.
    os.killpg(0, signal.SIGKILL)


async def _serve(engine: Engine, config: ReplicaConfig) -> None:
    stopped = anyio.Event()
    http_app = build_http_app(checks_origins=False)
    storages = partial(open_replica_storages, config)
    app = Lifespan(http_app, engine, stopped.set, replica_storages=storages)
    listening = socket_config(config.socket_path, config.root_path)
    # A service manager signals every process, and the parent's signal is then a second one.
    await run_server(app, listening, stopped, engine.drain, exit_code=None)


def main() -> None:
    """Serve as the config on standard input says, until a signal has drained the engine."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # One that is sent to all is for the parent.
    if sys.platform == "linux":  # A stopped process would not notice the end of its input.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=ReplicaConfig)
    threading.Thread(target=_die_with_parent, args=[Path(config.socket_path)], daemon=True).start()
    log_to_stderr(config.settings, replica=config.index)
    engine = Engine(**msgspec.structs.asdict(config.settings))
    exit_code = 1
    try:
        with advising_in_log(config.flags):
            anyio.run(_serve, engine, config)
        exit_code = 1 if engine.engine_dead else 0
    except Exception:
        logging.getLogger("foveal").exception("The replica has failed")
    # A hung device or an unfinished download has a thread that a normal exit would wait for.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
