"""The page, in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from bench.harness.inputs import data_uri, draw_image, video_uri
from bench.harness.server import Server, foveal
from tests.frontends.faulty import SLOW
from tests.frontends.playground.driving import (
    CLIP,
    PDF,
    PNG,
    UNTIL_STORED,
    choose,
    give,
    hold,
    new_chat,
    one_backend,
    opened,
    say,
    unlock,
)
from tests.media.documents import drawing, pdf


@one_backend
def test_a_thought_is_folded_above_the_answer_and_sent_back(page):
    held, deltas = hold(page), [{"content": "", "reasoning": "<b>Hm"}, {"content": "Red"}]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    usage = {"completion_tokens": 1, "prompt_tokens_details": {}}
    events += [json.dumps({"choices": [], "usage": usage}), "[DONE]"]
    with page.expect_request("**/v1/chat/completions"):
        say(page, "What?")
    expect(page.locator(".thought")).to_be_hidden()
    held[0].fulfill(body="".join(f"data: {event}\n\n" for event in events))
    expect(page.locator(".assistant .text")).to_have_text("Red")
    expect(page.get_by_text("<b>Hm")).to_be_hidden()
    page.get_by_text("Thought").click()
    expect(page.get_by_text("<b>Hm")).to_be_visible()
    with page.expect_request("**/v1/chat/completions") as following:
        say(page, "Why?")
    assert following.value.post_data_json["messages"][1]["reasoning"] == "<b>Hm"


def test_a_chat_about_media_shows_text_and_figures(page):
    image, video = data_uri(draw_image(61, 128, 96)), video_uri(6)
    give(page, "drop", image)
    give(page, "paste", video)
    html = "<img src=x onerror=alert><b>bold</b>"
    page.extra = {"regex": html, "seed": SLOW}
    say(page, "<i>What?</i>")
    figures = page.locator(".figures")
    expect(figures).to_have_text(re.compile(r"First token [\d.]+ s · [\d.]+ tokens/s · \d+ of"))
    expect(page.locator(".text")).to_have_text(["<i>What?</i>", html])
    expect(page.locator(".text :not(p)")).to_have_count(0)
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

    new_chat(page)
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


@one_backend
def test_a_document_shows_its_page_count_and_some_pages_can_be_chosen(browser, server):
    with opened(browser, server) as page:
        choose(page, ("long.pdf", pdf(*[drawing(1)] * 400)))  # before the key is known
        expect(unlock(page).locator(".pages")).to_have_text("400 pages")
        say(page, "What?")
        expect(page.get_by_role("alert")).to_contain_text("long.pdf: the document has 400 pages")
        page.get_by_label("Pages of long.pdf").fill("2-3")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".text")).to_have_text(["What?", "fine"])
        page.reload()
        expect(page.locator(".user .pages")).to_have_text("2-3 of 400 pages")


def test_a_refused_message_comes_back_to_be_corrected(page):
    choose(page, ("scan.png", PDF))
    say(page, "What?")
    expect(page.get_by_role("alert")).to_contain_text("PDF")
    page.get_by_role("button", name="Remove scan.png").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".text")).to_have_text(["What?", "fine"])
    expect(page.get_by_role("alert")).to_have_count(0)


@one_backend
def test_the_key_gets_a_verdict_beside_its_box_and_its_error_passes(browser, server):
    with opened(browser, server) as page:
        page.set_viewport_size({"width": 360, "height": 640})
        key, verdict = page.get_by_label("API key"), page.locator("#verdict")
        expect(verdict).to_have_text("This server needs an API key")
        key.fill("“sésame”")
        expect(verdict).to_have_text("Wrong API key")
        expect(verdict).to_be_in_viewport(ratio=1)
        box, words = key.bounding_box(), verdict.bounding_box()
        assert box["y"] <= words["y"] < box["y"] + box["height"]
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("Wrong API key")
        key.fill("sesame")
        expect(verdict).to_have_text("Key accepted")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_label("Message")).to_have_value("Hello")
        assert "sesame" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


@one_backend
def test_an_unanswered_question_comes_back_ahead_of_what_was_typed_since(page):
    held, box = hold(page), page.get_by_label("Message")
    choose(page, ("scan.png", PDF))
    with page.expect_request("**/completions"):
        say(page, "One")
    box.fill("Two")
    held.pop().continue_()
    expect(box).to_have_value("One\nTwo")
    box.press("Enter")
    box.fill("Three")
    page.get_by_role("button", name="Stop").click()
    expect(box).to_have_value("One\nTwo\nThree")
    box.press("Enter")
    box.fill("Four")
    page.reload()
    expect(box).to_have_value("One\nTwo\nThree\nFour")
    expect(page.get_by_role("button", name="Remove scan.png")).to_be_visible()
    expect(page.locator("#chat > *")).to_have_count(0)


@one_backend
@pytest.mark.parametrize("counts", [(1, 2), (1, 1)])
def test_a_double_click_on_send_sends_once(page, counts):
    held = hold(page)
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").hover()
    with page.expect_request("**/completions"):
        for count in counts:
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            page.clock.run_for(200 if counts == (1, 1) else 700)
    expect(page.locator(".text")).to_have_text(["Hello", ""])
    [request] = held
    page.clock.resume()
    request.fallback()
    expect(page.locator(".text")).to_have_text(["Hello", "fine"])


@one_backend
def test_a_reload_keeps_the_chat_with_its_files_and_new_chat_forgets_them(page, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    page.locator("#files").set_input_files(tmp_path / "a.png")
    say(page, "What?")
    expect(page.locator(".figures")).to_contain_text("cached")
    page.extra = {"regex": "a{4000}", "seed": SLOW}
    say(page, "Go on")
    expect(page.locator(".text").last).to_contain_text("aaa")
    page.get_by_label("Detail").select_option("high")
    page.get_by_label("Message").fill("And?")
    assert page.evaluate(UNTIL_STORED, 1)
    (tmp_path / "a.png").unlink()
    page.reload()
    expect(page.locator(".text")).to_have_text(["What?", "fine", "Go on", re.compile("^a{3,}$")])
    expect(page.locator(".ending").last).to_contain_text("Cut off")
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 128)
    expect(page.get_by_label("Detail")).to_have_value("high")
    page.extra = {"regex": "fine"}
    unlock(page).get_by_label("Message").press("Enter")
    expect(page.locator(".text").nth(5)).to_have_text("fine")
    before, after = (page.sent[index]["messages"] for index in (0, -1))
    assert after[0]["content"][0]["image_url"] == before[0]["content"][0]["image_url"]
    assert after[4]["content"] == [{"type": "text", "text": "And?"}]

    new_chat(page)
    assert page.evaluate(UNTIL_STORED, 0)
    page.reload()
    expect(page.locator("#verdict")).to_contain_text("API key")
    expect(page.locator("#chat > *")).to_have_count(0)


@one_backend
def test_a_file_is_stored_for_a_week_and_then_said_to_be_gone(page):
    page.clock.set_system_time(1_700_000_000)
    choose(page, ("a.png", PNG))
    assert page.evaluate(UNTIL_STORED, 1)
    page.clock.set_system_time(1_700_000_000 + 8 * 24 * 3600)
    page.reload()
    expect(page.locator("#verdict")).to_contain_text("API key")
    assert page.evaluate(UNTIL_STORED, 0)
    page.reload()
    say(page, "What?")
    expect(page.get_by_role("alert")).to_contain_text("a.png was not kept by this browser")


@one_backend
def test_an_error_names_the_file_and_the_limit(page):
    error = page.get_by_role("alert")
    choose(page, ("clip.mkv", CLIP))  # of a type that the system does not know
    say(page, "What?")
    expect(page.locator(".figures")).to_contain_text("cached")
    choose(page, ("good.png", PNG), ("<b>scan.png", PDF))
    say(page, "And?")
    expect(error).to_have_text(re.compile("^<b>scan.png: the PDF is truncated"))
    page.get_by_role("button", name="Remove <b>scan.png").click()
    expect(error).to_have_count(0)

    choose(page, ("long.mp4", bytes(3 << 19)))
    say(page, "And?")
    expect(error).to_have_text(
        "long.mp4 is too large to send: it is 1.5 MiB, and max_media_bytes allows 1 MiB. "
        "Remove it with ×."  # noqa: RUF001
    )
    page.get_by_role("button", name="Remove long.mp4").click()
    choose(page, *((f"{number}.mp4", bytes(1 << 20)) for number in (1, 2, 3)))
    say(page, "And?")
    expect(error).to_have_text(re.compile("^With 3.mp4, .* too large .* max_body_bytes .* 3 MiB"))
    assert len(page.sent) == 2


@one_backend
def test_send_stays_on_a_phones_screen(page):
    page.set_viewport_size({"width": 360, "height": 640})
    name = "IMG_" + "0123456789" * 24
    choose(page, *((f"{name}{number}.png", PDF) for number in range(20)), ("a.mp4", CLIP))
    say(page, "What?")
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^IMG_\d{32}…\d{16}.png: .* PDF"))
    for button in ("Send", "New chat", f"Remove {name}0.png"):
        expect(page.get_by_role("button", name=button)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_follows_the_server_from_loading_to_its_death(browser, tiny_llm, tmp_path):
    settings = {"model": tiny_llm, "served_model_name": "tiny", "max_model_len": 400}
    with Server(
        foveal("tests.frontends.faulty"), settings | {"test_gate": tmp_path / "go"}
    ) as server:
        server.wait_until(lambda: server.http.get("/live"))
        with opened(browser, server) as page:
            error, model, ending = (
                page.get_by_role("alert"),
                page.locator("#model"),
                page.locator(".ending"),
            )
            say(page, "Hello")
            expect(error).to_contain_text("The model is loading.")
            page.context.set_offline(True)
            expect(error).to_contain_text("The server cannot be reached.")
            (tmp_path / "go").touch()
            page.context.set_offline(False)
            expect(model).to_have_text("tiny")
            expect(error).to_have_count(0)
            expect(page.get_by_label("API key")).to_be_hidden()

            page.extra = {"regex": "a{4000}"}
            say(page, "Go on")
            expect(ending).to_contain_text("Cut off. The model's context is full")
            say(page, "More")
            expect(error).to_have_text(re.compile("^The prompt is too long.* or press New chat.$"))
            new_chat(page)
            expect(error).to_have_count(0)

            page.extra |= {"seed": SLOW}
            say(page, "Go on")
            expect(page.locator(".assistant .text")).to_contain_text("aaa")
            server.process.kill()
            expect(ending).to_have_text("Cut off. The connection to the server was lost.")
            expect(model).to_have_text("The server cannot be reached")
            expect(page.locator(".assistant .text")).to_contain_text("aaa")
