"""An `LLM` ends its threads however it is let go of, and Ctrl-C stops only its call."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from bench.harness.inputs import user
from engine import LLM, StartupError, UnavailableError
from engine._runner.cpu import CpuRunner
from tests.engine.asking import greedy

SCRIPT = """import atexit, os, sys, threading, time
# This is registered first, so it runs last.
atexit.register(lambda: print([t.name for t in threading.enumerate() if "foveal" in t.name]))
from engine import LLM, SamplingParams
print("torch" in sys.modules, flush=True)
llm = LLM(sys.argv[1])

def announce():
    while not llm.stats().requests_running:
        time.sleep(0.01)
    print("working", flush=True)

threading.Thread(target=announce).start()
try:
    llm.generate(["Hi"] * 1_000_000, SamplingParams(ignore_eos=True))
except KeyboardInterrupt:
    while llm.stats().requests_running or llm.stats().requests_waiting:
        time.sleep(0.01)
    print('outcome="abort"' in llm._engine.metrics())
[output] = llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))
print(len(output.token_ids), flush=True)

if os.fork() == 0:
    try:
        llm.generate("Hi")
    except RuntimeError as error:
        llm.close()
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def test_a_script_survives_ctrl_c_and_a_fork_and_exits_without_closing(tiny_llm):
    command = [sys.executable, "-c", SCRIPT, tiny_llm]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background job would otherwise pass on that it ignores the signal.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, text=True, preexec_fn=restore, **pipes) as script:
        try:
            assert script.stdout.readline() == "False\n"
            assert script.stdout.readline() == "working\n"
            os.kill(script.pid, signal.SIGINT)
            out, err = script.communicate(timeout=120)
        finally:
            script.kill()
    assert out.splitlines() == [
        "True",
        "3",
        "an LLM does not survive a fork; make one in each process",
        "[]",
    ]
    assert script.returncode == 0
    assert "Traceback" not in err


def test_dropping_it_ends_its_threads_and_frees_the_model(tiny_llm, new_threads, monkeypatch):
    runners = weakref.WeakSet()
    init = CpuRunner.__init__
    monkeypatch.setattr(CpuRunner, "__init__", lambda it, *args: runners.add(it) or init(it, *args))
    llm = LLM(tiny_llm)
    outputs = llm.generate(["Hi", None], greedy(), use_tqdm=False)
    assert len(runners) == 1
    del llm
    assert [thread for thread in new_threads() if "foveal" in thread.name] == []
    gc.collect()
    assert len(runners) == 0
    assert len(outputs) == 2


def test_it_may_be_collected_on_its_own_loop(tiny_llm, new_threads):
    owner = [LLM(tiny_llm)]
    threads = new_threads()
    owner[0]._thread.call_soon(owner.clear)
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_closing_stops_another_threads_call_and_refuses_later_ones(tiny_vlm, origin):
    llm = LLM(tiny_vlm, allowed_media_domains="127.0.0.1")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.chat, user({"type": "image", "image": origin.hang()}))
        anyio.run(partial(origin.wait_until, requests=1))
        llm.close()
        with pytest.raises(UnavailableError, match="the LLM is closed"):
            call.result(60)
    llm.close()
    with pytest.raises(UnavailableError, match="the LLM is closed"):
        llm.chat("Hi")


def test_a_model_that_cannot_load_raises_and_leaves_no_thread(tmp_path, new_threads):
    with pytest.raises(StartupError, match=r"config\.json"):
        LLM(tmp_path)
    assert new_threads() == set()
