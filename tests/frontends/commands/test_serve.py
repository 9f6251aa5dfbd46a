"""One server, started as a deployment of vLLM would start it."""

import ssl

import httpx2
import pytest

from bench.harness.server import Server, foveal
from tests.frontends.faulty import SLOW
from tests.frontends.wire import PATH, body


@pytest.fixture(scope="module")
def server(tiny_llm, pem):
    flags = (
        "--api-key key-one key-two --served-model-name first second --root-path /llm/ -pp 2 "
        "--vllm-metrics --trust-remote-code --log-level warning --ssl-cert-reqs 2"
    )
    files = ["--ssl-certfile", pem[0], "--ssl-keyfile", pem[1], "--ssl-ca-certs", pem[0]]
    command = [*foveal("tests.frontends.faulty"), "--model", str(tiny_llm), *flags.split(), *files]
    trust = ssl.create_default_context(cafile=pem[0])
    trust.load_cert_chain(*pem)
    with Server(command, {"model": "replaced by the flag"}) as server:
        server.url = server.url.replace("http:", "https:")
        server.http.close()
        server.http = httpx2.Client(base_url=server.url, verify=trust, trust_env=False, timeout=60)
        yield server.wait_until_ready()


def keyed(key="key-one"):
    return {"authorization": f"Bearer {key}"}


def test_each_key_and_name_works_with_the_root_path_or_without(server):
    for key, name, root in (("key-one", "first", ""), ("key-two", "second", "/llm")):
        reply = server.http.post(root + PATH, json=body(model=name), headers=keyed(key))
        assert reply.json()["model"] == "first"
        assert server.http.post(root + PATH, json=body(), headers=keyed("key")).status_code == 401
        assert server.http.post(f"{root}/ping").status_code == 200
        assert server.http.get(f"{root}/version").json()["version"]
    cards = server.http.get("/v1/models", headers=keyed()).json()["data"]
    assert [card["id"] for card in cards] == ["first", "second"]
    [line] = server.log().splitlines()
    assert "WARNING --pipeline-parallel-size is ignored" in line


def test_a_client_without_a_certificate_is_not_served(server, pem):
    trust = ssl.create_default_context(cafile=pem[0])
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"{server.url}/health", verify=trust, trust_env=False)


def test_a_gateway_reads_vllms_gauges_without_a_key(server):
    def gauges():
        lines = server.http.get("/metrics").text.splitlines()
        return dict(line[5:].rsplit(" ", 1) for line in lines if line.startswith("vllm:"))

    labels = '{engine="0",model_name="first"}'
    request = body(stream=True, max_tokens=900, seed=SLOW)
    with server.http.stream("POST", PATH, json=request, headers=keyed()):
        server.wait_until(lambda: gauges()[f"num_requests_running{labels}"] == "1.0")
        found, blocks = gauges(), int(server.metrics()["kv_blocks_capacity"])
    assert 0 < float(found[f"kv_cache_usage_perc{labels}"]) < 1
    assert found[f"num_requests_waiting{labels}"] == "0.0"
    assert f'cache_config_info{{block_size="16",engine="0",num_gpu_blocks="{blocks}"}}' in found
