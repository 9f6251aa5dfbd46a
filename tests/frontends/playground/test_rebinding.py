"""DNS rebinding in headless Chromium: names that are not the server's lead to its address."""

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.harness.server import Server, foveal
from tests.frontends.playground.driving import CHROMIUM, QUIET

RESOLVER = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# The page tries to pass for another kind of client.
STATUSES = """async () => {
  const options = { referrerPolicy: "no-referrer", headers: { "user-agent": "curl/8" } };
  const status = async (method, path) => (await fetch(path, { ...options, method })).status;
  return [
    await status("GET", "/v1/models"),
    await status("HEAD", "/"),
    await status("GET", "/metrics"),
    (await fetch("/ping", { method: "POST" })).status,
  ];
}"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


def test_only_a_page_at_an_address_or_a_listed_name_can_use_the_server(tiny_llm):
    settings = {"model": tiny_llm, "allowed_origins": "http://listed.test"}
    with Server(foveal(), settings) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, RESOLVER])
        page = browser.new_page()
        server.wait_until_ready()
        for host in ("127.0.0.1", "listed.test"):
            assert page.goto(f"http://{host}:{server.port}/").status == 200
            assert page.evaluate(STATUSES) == [200] * 4

        rebound = f"http://rebound.test:{server.port}"
        assert page.goto(rebound).status == 403
        expect(page.locator("body")).to_contain_text(f"add '{rebound}' to allowed_origins")
        assert page.evaluate(STATUSES) == [403] * 4
