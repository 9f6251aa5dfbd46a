"""The log's two formats. Setting one up changes the whole process, so each has its own."""

import json
import subprocess
import sys

from bench.harness.server import Server, foveal

PROGRAM = """
import logging, sys, threading, warnings
from engine import Settings
from frontends._server.logs import log_to_stderr

settings = Settings(log_format=sys.argv[1])
log_to_stderr(settings, replica=2)
log_to_stderr()
log_to_stderr(settings)
logging.getLogger("foveal").info("two\\nlines \\ud800")
if settings.log_format == "json":
    library = logging.getLogger("library")
    library.addHandler(logging.StreamHandler())
    library.propagate = False
    logging.getLogger("library.module").warning("with a handler")
    logging.getLogger("asyncio").error("without one")
    warnings.warn("deprecated")
    threading.Thread(target=lambda: 1 / 0).start()
"""


def logged(log_format):
    command = [sys.executable, "-c", PROGRAM, log_format]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_a_text_line_shows_its_replica():
    first, _ = logged("text")
    assert first.endswith(" INFO [replica 2] two")


def test_every_line_is_json_whoever_logs_it():
    ours, library, bare, warning, uncaught = lines = list(map(json.loads, logged("json")))
    assert {line["replica"] for line in lines} == {2}
    assert (ours["level"], ours["message"]) == ("info", "two\nlines \ud800")
    assert (library["logger"], bare["logger"]) == ("library.module", "asyncio")
    assert "UserWarning: deprecated" in warning["message"]
    assert uncaught["exception"].endswith("ZeroDivisionError: division by zero")


def test_the_cause_of_a_failed_start_is_one_line_of_json(tiny_llm):
    flags = [str(tiny_llm), "--log-format", "json", "--otlp-traces-endpoint", "http://"]
    with Server([*foveal(), *flags], {}) as server:
        assert server.process.wait(60) == 1
        line = json.loads(server.log())
    assert line["level"] == "critical"
    assert line["message"].startswith("--otlp-traces-endpoint: it must be like")
