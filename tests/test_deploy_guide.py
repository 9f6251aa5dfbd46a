"""Checks the Dockerfile, the Kubernetes manifest and docs/deploy.md against the real server.

No container is built or run.
"""

import json
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import yaml

from bench.harness.inputs import user
from bench.harness.server import Server
from engine import Settings
from frontends.cli import parser

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
GUIDE = (ROOT / "docs/deploy.md").read_text().replace("\\\n", "")
DEPLOYMENT, SERVICE, _ = yaml.safe_load_all((ROOT / "docs/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


def instruction(name):
    """Return the JSON array with which the Dockerfile's instruction of that name ends."""
    [array] = re.findall(rf"^{name} .*?(\[.*\])$", DOCKERFILE, re.MULTILINE)
    return json.loads(array)


def command_words(arguments):
    """Return the words that `foveal` gets in a container with those arguments."""
    entrypoint = instruction("ENTRYPOINT")
    return [*entrypoint[entrypoint.index("foveal") + 1 :], *arguments]


def test_the_service_reaches_the_address_that_the_container_listens_on():
    arguments = parser().parse_args(command_words(CONTAINER["args"]))
    [service_port] = SERVICE["spec"]["ports"]
    assert arguments.host == "0.0.0.0"
    assert CONTAINER["ports"] == [
        {"name": service_port["targetPort"], "containerPort": arguments.port}
    ]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]


def test_the_grace_period_covers_the_drain():
    arguments = parser().parse_args(command_words(CONTAINER["args"]))
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    drain_seconds = float(pause) + float(arguments.shutdown_timeout)
    assert POD["terminationGracePeriodSeconds"] >= drain_seconds + 10


def test_the_guides_commands_parse_and_leave_time_for_the_drain():
    commands = re.findall(r"^docker run (.*) foveal(?::cpu)? (\S+/\S+.*)", GUIDE, re.MULTILINE)
    assert len(commands) == GUIDE.count("docker run") == 4
    for docker_flags, words in commands:
        assert parser().parse_args(command_words(shlex.split(words))).MODEL
        [stop_timeout] = re.findall(r"--stop-timeout (\d+)", docker_flags)
        assert int(stop_timeout) > Settings().shutdown_timeout


def test_both_images_run_as_the_manifests_user():
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n((?:(?!FROM).*\n)*)", DOCKERFILE, re.MULTILINE))
    user_id = POD["securityContext"]["runAsUser"]
    assert user_id != 0
    for name in ("cpu", "gpu"):
        assert f"USER {user_id}:" in stages[name]


def test_a_build_gets_every_package_and_asks_for_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["packages"]["find"]["include"]
    needed = {pattern.removesuffix("*") for pattern in patterns}
    needed |= {"pyproject.toml", "setup.py", project["project"]["readme"]}
    assert needed <= set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    extras = ",".join(re.findall(r"/source\[(.*)\]", DOCKERFILE)).split(",")
    assert set(extras) <= project["project"]["optional-dependencies"].keys()


def probes(server):
    """Return the probes that pass, when they are sent as Kubernetes and Docker send them."""
    passing = set()
    headers = {"host": "10.1.2.3:8000", "user-agent": "kube-probe/1.37"}
    for name in ("startup", "readiness", "liveness"):
        path = CONTAINER[f"{name}Probe"]["httpGet"]["path"]
        if httpx2.get(server.url + path, headers=headers, trust_env=False).is_success:
            passing.add(name)
    _, flag, script = instruction("HEALTHCHECK")
    command = [sys.executable, flag, script.replace("8000", str(server.port))]
    if subprocess.run(command).returncode == 0:
        passing.add("docker")
    return passing


def test_the_probes_follow_a_pod_from_loading_to_the_end_of_its_drain(tiny_llm, tmp_path):
    _, *flags = CONTAINER["args"]
    here = ["--device", "cpu", "--host", "127.0.0.1", "--port", "{port}"]
    words = command_words([str(tiny_llm), *flags, *here])
    loaded = tmp_path / "loaded"
    answered = tmp_path / "answered"
    settings = {"model": tiny_llm, "api_key": "sesame", "test_gate": loaded, "test_ping_seconds": 9}
    body = {"messages": user("Hi"), "max_tokens": 2, "cache_salt": f"wait for {answered}"}
    command = [sys.executable, "-m", "tests.frontends.faulty", *words]

    with ThreadPoolExecutor(1) as pool, Server(command, settings) as server:
        server.wait_until(lambda: server.http.get("/version"))
        assert probes(server) == {"liveness"}
        loaded.touch()
        server.wait_until_ready()
        assert probes(server) == {"startup", "readiness", "liveness", "docker"}

        reply = pool.submit(server.http.post, "/v1/chat/completions", json=body)
        server.wait_until(lambda: server.metrics()["requests_waiting"])
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: server.http.get("/health").status_code == 503)
        assert probes(server) == {"liveness"}
        answered.touch()
        assert reply.result(60).status_code == 200
        assert server.process.wait(60) == 0
