"""Opens the page in headless Chromium, and acts on it as a user does."""

import base64
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from bench.harness.inputs import data_uri, draw_image, video_uri

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
# No name resolves, so the browser's own services reach nothing.
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PDF = b"%PDF-1.7"
PNG, CLIP = (
    base64.b64decode(uri.partition(",")[2])
    for uri in (data_uri(draw_image(62, 128, 96), "PNG"), video_uri(7))
)
UNTIL_STORED = """async (wanted) => {
  const done = (request) => new Promise((go) => (request.onsuccess = () => go(request.result)));
  const database = await done(indexedDB.open("foveal"));
  for (const end = performance.now() + 60_000; performance.now() < end; ) {
    const values = await done(database.transaction("files").objectStore("files").getAll());
    if (values.filter((value) => value instanceof Blob).length === wanted) return true;
  }
}"""
GIVE = """([type, mime, base64]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  data.items.add(new File([bytes], "file", { type: mime }));
  document.body.dispatchEvent(type === "drop"
    ? new DragEvent(type, { dataTransfer: data, bubbles: true })
    : new ClipboardEvent(type, { clipboardData: data, bubbles: true }));
}"""
SCRIPT_NEXT_ANSWER = """() => {
  const realFetch = fetch;
  const { promise, resolve } = Promise.withResolvers();
  window.asked = promise;
  const start = (body) => {
    window.emit = (event) => {
      const data = event === "[DONE]" ? event : JSON.stringify(event);
      body.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
    };
    resolve();
  };
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    window.fetch = realFetch;
    return new Response(new ReadableStream({ start }));
  };
}"""

# For what happens in the browser alone.
one_backend = pytest.mark.parametrize("running", ["asyncio"], indirect=True)


@contextmanager
def opened(browser, server):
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
        yield page
        assert errors == []
        assert [url for url in urls if not url.removeprefix("blob:").startswith(server.url)] == []


def unlock(page):
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("Message").focus()
    expect(page.locator("#model")).to_have_text("tiny")
    return page


def choose(page, *files):
    """Each is a name and its bytes."""
    kinds = {"png": "image/png", "mp4": "video/mp4"}
    page.locator("#files").set_input_files(
        [
            {
                "name": name,
                "mimeType": kinds.get(name[-3:], "application/x-unknown"),
                "buffer": data,
            }
            for name, data in files
        ]
    )


def hold(page):
    """Keeps chat requests from the server. They are in the list that this gives."""
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    return held


def give(page, how, uri):
    page.evaluate(GIVE, [how, *re.fullmatch("data:(.*);base64,(.*)", uri).groups()])


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def new_chat(page):
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Delete").click()


def begin_answer(page, question="What?"):
    """Ask a question whose answer the test writes, with `stream` and `end_answer`."""
    page.evaluate(SCRIPT_NEXT_ANSWER)
    say(page, question)
    page.evaluate("() => asked")


def stream(page, text, field="content"):
    page.evaluate("event => emit(event)", {"choices": [{"delta": {"content": "", field: text}}]})


def end_answer(page):
    usage = {
        "completion_tokens": 1,
        "prompt_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    page.evaluate("event => emit(event)", {"choices": [], "usage": usage})
    page.evaluate("emit('[DONE]')")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def answer(page, text):
    """Add a whole turn to the chat, and return the locator of its answer."""
    begin_answer(page)
    stream(page, text)
    end_answer(page)
    return page.locator(".assistant .text").last
