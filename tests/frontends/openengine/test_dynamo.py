"""Dynamo's frontend and sidecar in front of a real server.

Opt in by naming, in FOVEAL_TEST_DYNAMO, the Python of an environment that has `ai-dynamo`.
"""

import os

import psutil
import pytest
from smg_grpc_proto.generated.vllm_engine_pb2 import GetModelInfoRequest

from bench.harness.server import Server, foveal
from tests.frontends.faulty import SLOW
from tests.frontends.peers import JSON, Worker, chat, said
from tests.frontends.wire import Http1, body

PYTHON = os.environ.get("FOVEAL_TEST_DYNAMO")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTS = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")


@pytest.mark.skipif(not PYTHON, reason="FOVEAL_TEST_DYNAMO is not set")
def test_dynamo_completes_a_chat_and_cancels_one(tmp_path):
    run = ["env", "DYN_DISCOVERY_BACKEND=file", f"DYN_FILE_KV={tmp_path}", "HF_HUB_OFFLINE=1"]
    run += ["DYN_REQUEST_PLANE=tcp", "DYN_EVENT_PLANE=zmq"]
    run += [*(f"DYN_{name}_HOST=127.0.0.1" for name in HOSTS), PYTHON, "-m"]
    with Worker(foveal("tests.frontends.faulty"), {"model": MODEL}) as worker:
        folder = worker.wait_until_ready().smg("GetModelInfo", GetModelInfoRequest()).model_path
        sidecar = ["dynamo.trtllm.sidecar", "--grpc-endpoint", worker.address]
        front = ["dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", "{port}"]
        with (
            Server([*run, *sidecar, "--model-path", folder], {}) as sidecar,
            Server([*run, *front], {}) as front,
        ):
            sidecar.wait_until(lambda: front.http.get("/v1/models").json()["data"])
            for process in (*sidecar.processes(), *front.processes()):
                sockets = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
                assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1"}, sockets
            [model] = front.http.get("/v1/models").json()["data"]
            asked = body("What is the capital of France?", max_tokens=30, ignore_eos=False)
            reply = chat(front, asked | {"model": model["id"]})
            assert said(reply) == said(chat(worker, asked))
            assert ("Paris" in said(reply), reply["choices"][0]["finish_reason"]) == (True, "stop")
            long = body(model=model["id"], seed=SLOW, max_tokens=4000, stream=True)
            front.headers = JSON
            with Http1(front, long).upload():
                worker.wait_until_running()
            worker.wait_until(lambda: worker.aborts() == 1)
