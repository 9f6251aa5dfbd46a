"""Pasting and removing files, and the advice that comes with a refusal."""

import re
import time

from playwright.sync_api import expect

from tests.frontends.playground.driving import PDF, PNG, answer, choose, new_chat, one_backend, say
from tests.media.documents import drawing, pdf

COPY_WITH_IMAGE = """async ([text, bytes]) => {
  const image = new Blob([new Uint8Array(bytes)], { type: "image/png" });
  await navigator.clipboard.write([new ClipboardItem({ "text/plain": text, "image/png": image })]);
}"""

pytestmark = one_backend


def test_text_that_is_pasted_with_an_image_is_kept(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    box = page.get_by_label("Message")
    box.fill("Is ?")
    box.press("ArrowLeft")
    page.evaluate(COPY_WITH_IMAGE, ["this red", list(PNG)])
    box.press("ControlOrMeta+v")
    expect(box).to_have_value("Is this red?")
    expect(page.locator("#attached img")).to_have_count(1)

    box.fill("")
    page.get_by_role("heading").click()
    page.keyboard.press("ControlOrMeta+v")
    expect(box).to_have_value("this red")

    # A file manager adds the file's path.
    page.evaluate(COPY_WITH_IMAGE, ["/pictures/image.png", list(PNG)])
    box.press("ControlOrMeta+v")
    expect(page.locator("#attached img")).to_have_count(3)
    expect(box).to_have_value("this red")


def test_a_double_click_or_a_double_tap_removes_one_file(page):
    choose(page, *((f"{letter}.png", PNG) for letter in "abcd"))
    expect(page.locator("#attached img").last).to_have_js_property("naturalWidth", 128)
    buttons = page.get_by_role("button", name="Remove")
    box = buttons.first.bounding_box()
    session = page.context.new_cdp_session(page)
    start = time.time()
    # The clicks carry their own times, so a busy machine cannot pull them apart. They are a slow
    # double click, two taps that the screen does not count, and a single click.
    for seconds, count in ((0, 1), (0.7, 2), (2, 1), (2.2, 1), (4, 1)):
        click = {"x": box["x"] + 5, "y": box["y"] + 5, "button": "left", "clickCount": count}
        for kind in ("mousePressed", "mouseReleased"):
            event = click | {"type": kind, "timestamp": start + seconds}
            session.send("Input.dispatchMouseEvent", event)
    expect(buttons).to_have_count(1)
    expect(buttons).to_have_accessible_name("Remove d.png")


def test_a_long_document_gets_advice_that_helps_and_the_error_goes_with_its_cause(page):
    error = page.get_by_role("alert")
    pages = page.get_by_label("Pages of long.pdf")
    send = page.get_by_role("button", name="Send")
    answer(page, "Hello")
    choose(page, ("long.pdf", pdf(*[drawing(1)] * 60)))
    page.get_by_label("Detail").select_option("high")
    say(page, "What?")
    expect(error).to_contain_text("long.pdf: the document has 60 pages, and the prompt is too long")
    advice = "tokens. Choose fewer pages in its Pages box, or set Detail to Low.$"
    expect(error).to_have_text(re.compile(advice))
    page.get_by_label("Message").fill("What is it?")
    expect(error).to_be_visible()
    page.get_by_label("Detail").select_option("low")
    expect(error).to_have_count(0)

    for choice, words in (("300", "asks for page 300"), ("x", "must be like")):
        pages.fill(choice)
        expect(error).to_have_count(0)
        send.click()
        expect(error).to_contain_text(f"long.pdf: its Pages box {words}")
    pages.fill("2")
    expect(error).to_have_count(0)
    send.click()
    expect(page.locator(".text")).to_have_text(["What?", "Hello", "What is it?", "fine"])


def test_an_error_stays_until_its_own_cause_is_changed(page):
    error = page.get_by_role("alert")
    choose(page, ("good.png", PNG), ("bad.png", PDF))
    say(page, "What?")
    expect(error).to_have_text(re.compile(r"^bad.png: .* Remove it with \u00d7.$"))
    page.get_by_role("button", name="Remove good.png").press("Enter")
    expect(error).to_be_visible()
    page.get_by_role("button", name="Remove bad.png").press("Enter")
    expect(error).to_have_count(0)

    say(page, "Why? " * 10_000)
    expect(error).to_have_text(re.compile("^The prompt is too long.* Shorten your message.$"))
    page.get_by_label("Message").fill("Why?")
    expect(error).to_have_count(0)


def test_a_file_of_an_earlier_turn_can_go_only_with_the_chat(page):
    choose(page, ("bad.png", PDF))
    answer(page, "Red")
    say(page, "Why?")
    expect(page.get_by_role("alert")).to_have_text(re.compile("^bad.png: .* Press New chat.$"))
    new_chat(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Why?")
