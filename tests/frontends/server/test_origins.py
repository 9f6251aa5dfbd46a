"""Cross-origin requests. No model is needed, so these servers never finish loading one."""

import pytest

from bench.harness.server import Server, foveal
from tests.frontends.wire import PATH, body

APP, OTHER = "https://app.example", "https://other.example"
ALLOWED = "access-control-allow-origin"
FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
OTHER_CLIENTS = [
    {"user-agent": "Prometheus/3.5.0"},
    {"user-agent": "node", "sec-fetch-mode": "cors", "accept-language": "*"},
    {"user-agent": "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0; en-US) PowerShell/7.5.0"},
]
REQUESTS = [
    *(("GET", path) for path in ("/", "/v1/models", "/metrics", "/health", "/v2", "/nowhere")),
    *((method, PATH) for method in ("HEAD", "POST", "OPTIONS", "PUT")),
]


@pytest.fixture(scope="module", params=["", f"{APP}/,https://more.example", "*"])
def loading(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    settings = {"model": folder, "test_gate": folder / "never", "api_key": "sesame"}
    settings["allowed_origins"] = request.param
    with Server(foveal("tests.frontends.faulty"), settings) as server:
        server.wait_until(lambda: server.http.get("/live"))
        server.listed = request.param
        yield server


@pytest.mark.parametrize("origin", [APP, OTHER])
def test_only_a_listed_origin_is_let_in(loading, origin):
    keyless = {"origin": origin, "authorization": ""}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-any"}
    responses = [
        loading.http.options(PATH, headers=keyless | asked),
        loading.http.post(PATH, json=body(), headers=keyless),
        loading.http.post(PATH, json=body(), headers={"origin": origin}),
        loading.http.get("/v1/models", headers={"origin": origin}),
    ]
    statuses = [response.status_code for response in responses]
    granted = {response.headers.get(ALLOWED) for response in responses}
    if origin in loading.listed or loading.listed == "*":
        assert (statuses, granted) == ([200, 401, 503, 200], {origin})
        assert responses[0].headers["access-control-allow-headers"] == "x-any"
    else:
        assert (statuses, granted) == ([403, 403, 403, 200], {None})


def test_the_servers_own_page_is_let_in_even_behind_a_proxy(loading):
    for headers in ({"origin": loading.url}, {"origin": OTHER, "sec-fetch-site": "same-origin"}):
        assert loading.http.post(PATH, json=body(), headers=headers).status_code == 503


@pytest.mark.parametrize("sign", ["origin", "sec-fetch-site", "user-agent"])
def test_a_browser_may_use_only_a_host_that_cannot_be_rebound(loading, sign):
    def refused(host):
        signs = {"origin": f"http://{host}", "sec-fetch-site": "same-origin", "user-agent": FIREFOX}
        headers = {"host": host, sign: signs[sign]}
        responses = [loading.http.request(*each, headers=headers) for each in REQUESTS]
        return {response.status_code == 403 for response in responses}

    for host in ("localhost:8000", "192.0.2.7", "[::1]:8000"):
        assert refused(host) == {False}
    for host in ("rebound.example:8000", "127.0.0.1.example", "localhost.example", "a.app.example"):
        assert refused(host) == {loading.listed != "*"}
    for host in ("app.example", "APP.example:8000"):
        assert refused(host) == {loading.listed == ""}


@pytest.mark.parametrize("headers", OTHER_CLIENTS)
def test_other_clients_may_use_any_host(loading, headers):
    headers = {"host": "foveal.default.svc:8000", **headers}
    assert loading.http.get("/metrics", headers=headers).status_code == 200
    assert loading.http.post(PATH, json=body(), headers=headers).status_code == 503
