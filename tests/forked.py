"""Starts `python -m ...` from a process that has imported torch and `transformers` already.

Those imports take most of a tiny server's life, and the tests start dozens. The README's examples,
the install, the tests of loading and the other ranks still start from nothing.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "engine._runner.startup",
    "frontends._app.http_app",
    "hypercorn.asyncio",
    "hypercorn.trio",
]


def _run(words, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    for number in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = words
    # Its workers are then daemons as ever, and need not import anything again either.
    with mock.patch("hypercorn.run.get_context", lambda _: multiprocessing.get_context("fork")):
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def prepare():
    """A process has one such server, which imports what its first user asks for."""
    _CONTEXT.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()


class Forked:
    """As much of `subprocess.Popen` as a `Server` and its tests use."""

    def __init__(self, command, env, stdout, stderr):
        assert command[:2] == [sys.executable, "-m"] and stdout is stderr
        prepare()
        self._process = _CONTEXT.Process(target=_run, args=(command[2:], dict(env), stdout.name))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def launch(command, **options):
    ours = command[1:2] == ["-m"] and command[2].startswith(("frontends", "tests", "hypercorn"))
    return (Forked if ours else subprocess.Popen)(command, **options)
