"""What the browser keeps of a chat, and what New chat deletes."""

import base64
import time

from playwright.sync_api import expect

from tests.frontends.playground.driving import (
    PNG,
    UNTIL_STORED,
    answer,
    choose,
    new_chat,
    one_backend,
    say,
    unlock,
)
from tests.media.documents import drawing, pdf

# This stores a chat as the first release did, which recorded neither tabs nor holds.
STORE_AS_FIRST_RELEASE = """async ([chat, files]) => {
  const done = (request) => new Promise((go) => (request.onsuccess = () => go(request.result)));
  const request = indexedDB.open("foveal");
  request.onupgradeneeded = () => request.result.createObjectStore("files");
  const store = (await done(request)).transaction("files", "readwrite").objectStore("files");
  for (const [id, type, bytes] of files) {
    await done(store.put(new Blob([new Uint8Array(bytes)], { type }), id));
  }
  sessionStorage.setItem("foveal /", JSON.stringify(chat));
}"""

pytestmark = one_backend


def copy_of(page):
    """Return a new tab that starts with a copy of the page's sessionStorage."""
    with page.expect_popup() as popup:
        page.evaluate("void open(location.href)")
    expect(popup.value.locator("#verdict")).to_contain_text("API key")
    return popup.value


def test_new_chat_asks_first(page):
    choose(page, ("a.png", PNG))
    answer(page, "Red")
    page.get_by_role("button", name="New chat").dblclick()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="New chat").press("Enter")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator(".text")).to_have_text(["What?", "Red"])
    assert page.evaluate(UNTIL_STORED, 1)
    new_chat(page)
    expect(page.locator("#chat > *")).to_have_count(0)
    assert page.evaluate(UNTIL_STORED, 0)


def test_a_file_stays_until_every_tab_that_has_it_lets_go(page):
    choose(page, ("sent.png", PNG))
    answer(page, "Red")
    choose(page, ("waiting.png", PNG))
    assert page.evaluate(UNTIL_STORED, 2)
    page.reload()
    first = copy_of(page)
    second = copy_of(page)
    for leaving, staying in ((first, page), (page, second)):
        new_chat(leaving)
        leaving.get_by_role("button", name="Remove waiting.png").click()
        assert leaving.evaluate(UNTIL_STORED, 2)
        staying.reload()
        for image in (".user img", "#attached img"):
            expect(staying.locator(image)).to_have_js_property("naturalWidth", 128)
    new_chat(second)
    assert second.evaluate(UNTIL_STORED, 1)
    second.get_by_role("button", name="Remove waiting.png").click()
    assert second.evaluate(UNTIL_STORED, 0)


def test_a_chat_that_the_first_release_stored_opens_whole(page, server):
    document = pdf(drawing(1), drawing(2), drawing(3))
    now = int(time.time() * 1000)
    image = {"id": f"{now} 0.1", "name": "a.png", "size": len(PNG), "kind": "image", "paged": False}
    paged = {"id": f"{now} 0.12", "name": "b.pdf", "size": len(document), "kind": "image"}
    paged |= {"paged": True, "pageCount": 3, "pages": "2"}
    turn = {"items": [image], "question": "What?", "reply": " **Red**", "thought": "Hm"}
    turn |= {"summary": "First token 0.10 s", "ending": "Cut off by the server."}
    chat = {"turns": [turn], "attached": [paged], "text": "And?", "detail": "high"}
    files = [
        [image["id"], "image/png", list(PNG)],
        [paged["id"], "application/pdf", list(document)],
    ]
    page.goto(f"{server.url}/version")
    page.evaluate("sessionStorage.clear()")
    page.evaluate(STORE_AS_FIRST_RELEASE, [chat, files])

    page.goto(server.url)
    unlock(page)
    expect(page.locator(".text")).to_have_text(["What?", "Red"])
    expect(page.locator(".thought p")).to_have_text("Hm")
    expect(page.locator(".figures")).to_have_text(turn["summary"])
    expect(page.locator(".ending")).to_have_text(turn["ending"])
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 128)
    expect(page.locator(".pages")).to_have_text("2 of 3 pages")
    expect(page.get_by_label("Pages of b.pdf")).to_have_value("2")
    expect(page.get_by_label("Message")).to_have_value("And?")
    expect(page.get_by_label("Detail")).to_have_value("high")

    page.get_by_label("Detail").select_option("low")
    say(page, "And?")
    expect(page.locator(".text").nth(3)).to_have_text("fine")
    first, _, second = page.sent[-1]["messages"]
    for message, data in ((first, PNG), (second, document)):
        assert message["content"][0]["image_url"]["url"].endswith(base64.b64encode(data).decode())

    # A copy of this tab may still be open, and has recorded no holds.
    new_chat(page)
    assert page.evaluate(UNTIL_STORED, 2)
