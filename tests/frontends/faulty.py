"""The real server, with faults that a request sets off by its `seed`."""

import os
import signal
import threading
import time
from pathlib import Path

from engine import EngineError
from engine._outputs.reply import Reply
from frontends.asgi import app
from frontends.cli import main

CRASH, HANG, SLOW, FAIL = 1001, 1002, 1003, 1010
__all__ = ["app"]


def _install():
    original = Reply.next

    def next_(self, *args):
        seed = self._params.seed
        if seed == CRASH:
            raise SystemExit("the device is gone " + "x" * 300 + "\nsecond line")
        if seed == HANG:
            threading.Event().wait()
        if seed == FAIL:
            raise EngineError("this request fails")
        if seed == SLOW:
            time.sleep(0.02)
        return original(self, *args)

    Reply.next = next_


def _hold_loading(gate):
    from engine._runtime.scheduler_thread import SchedulerThread

    original = SchedulerThread._load_and_serve

    def load(self):
        while not gate.exists():
            self._check_stopping()
            time.sleep(0.01)
        original(self)

    SchedulerThread._load_and_serve = load


def _ping_often(seconds):
    """Also holds a request whose `cache_salt` is "wait for PATH", until that file exists."""
    from engine._inputs.prompts import PromptRenderer
    from frontends._server import events

    original = PromptRenderer.render

    def render(self, given, *args):
        _, asked, path = str(given.cache_salt).partition("wait for ")
        while asked and not Path(path).exists():
            time.sleep(0.01)
        return original(self, given, *args)

    PromptRenderer.render = render
    events._PING_SECONDS = seconds


if "FOVEAL_MODEL" in os.environ:  # in the server, not in a test that imports the seeds
    _install()
    if gate := os.environ.get("FOVEAL_TEST_GATE"):
        _hold_loading(Path(gate))
    if seconds := os.environ.get("FOVEAL_TEST_PING_SECONDS"):
        _ping_often(float(seconds))

if __name__ == "__main__":
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main()
