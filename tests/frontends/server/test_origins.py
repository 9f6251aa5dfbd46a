"""Cross-origin requests. No model is needed, so these servers never finish loading one."""

import pytest

from bench.server import Server, foveal
from tests.frontends.wire import PATH, body

APP, OTHER = "https://app.example", "https://other.example"
ALLOWED = "access-control-allow-origin"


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
