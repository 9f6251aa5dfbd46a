"""The page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.inputs import data_uri, picture, video_uri
from tests.frontends.faulty import SLOW

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
# No name resolves, so the browser's own services reach nothing.
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
GIVE = """([type, mime, base64]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  data.items.add(new File([bytes], "file", { type: mime }));
  document.body.dispatchEvent(type === "drop"
    ? new DragEvent(type, { dataTransfer: data, bubbles: true })
    : new ClipboardEvent(type, { clipboardData: data, bubbles: true }));
}"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, LOOPBACK_ONLY])


@pytest.fixture
def page(browser, server):
    """`page.extra` is added to each chat request, to steer the random model."""
    with browser.new_context() as context:
        page = context.new_page()
        page.extra, page.sent, urls, errors = {"regex": "fine"}, [], [], []

        def steer(route):
            page.sent.append(route.request.post_data_json)
            route.continue_(post_data=page.sent[-1] | page.extra)

        page.route("**/v1/chat/completions", steer)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Security" in said.text and errors.append(said.text))
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Message").focus()
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
        assert errors == []
        assert [url for url in urls if not url.removeprefix("blob:").startswith(server.url)] == []


def give(page, how, uri):
    page.evaluate(GIVE, [how, *re.fullmatch("data:(.*);base64,(.*)", uri).groups()])


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_about_media_shows_text_and_figures(page):
    image, video = data_uri(picture(61, 128, 96)), video_uri(6)
    give(page, "drop", image)
    give(page, "paste", video)
    html = "<img src=x onerror=alert><b>bold</b>"
    page.extra = {"regex": html, "seed": SLOW}
    say(page, "<i>What?</i>")
    figures = page.locator(".figures")
    expect(figures).to_have_text(re.compile(r"First token [\d.]+ s · [\d.]+ tokens/s · \d+ of"))
    expect(page.locator(".text")).to_have_text(["<i>What?</i>", html])
    expect(page.locator(".text *")).to_have_count(0)
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 128

    page.extra = {"regex": "fine"}
    say(page, "And?")
    expect(figures.nth(1)).to_have_text(re.compile(r" [1-9]\d+ of \d+ prompt tokens cached"))
    page.get_by_label("Detail").select_option("high")
    say(page, "Closer?")
    expect(figures.nth(2)).to_contain_text("cached")
    first, second, third = (request["messages"] for request in page.sent)
    assert first[0]["content"][:2] == [
        {"type": "image_url", "image_url": {"url": image}, "detail": "low"},
        {"type": "video_url", "video_url": {"url": video}},
    ]
    assert second[1] == {"role": "assistant", "content": [{"type": "text", "text": html}]}
    assert third[0]["content"][0]["detail"] == "high"

    page.get_by_role("button", name="New chat").click()
    say(page, "Hello")
    expect(page.locator(".text")).to_have_text(["Hello", "fine"])
    assert len(page.sent[-1]["messages"]) == 1


def test_stop_ends_the_request_and_keeps_what_came(page, server):
    page.extra = {"regex": "a{4000}", "seed": SLOW}
    say(page, "Go on")
    expect(page.locator(".assistant .text")).to_contain_text("aaa")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_have_text("Stopped")
    server.wait_until(lambda: server.metrics()["requests_running"] == 0, 20)
    expect(page.locator(".assistant .text")).to_contain_text("aaa")


def test_a_refused_message_comes_back_to_be_corrected(page):
    file = {"name": "scan.png", "mimeType": "image/png", "buffer": b"%PDF-1.7"}
    page.locator("#files").set_input_files(file)
    say(page, "What?")
    expect(page.get_by_role("alert")).to_contain_text("PDF")
    page.get_by_role("button", name="Remove scan.png").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".text")).to_have_text(["What?", "fine"])
    expect(page.get_by_role("alert")).to_have_count(0)
