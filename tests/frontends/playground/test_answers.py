"""How an answer is shown, selected, copied and kept in view."""

from playwright.sync_api import expect

from bench.harness.inputs import data_uri, draw_image
from tests.frontends.playground.driving import (
    PNG,
    UNTIL_STORED,
    answer,
    begin_answer,
    choose,
    end_answer,
    give,
    one_backend,
    stream,
    unlock,
)

RICH = """# Invoice

It has **two** lines, and `code`.
| Item | Price |
|:--|--:|
| Tea<br>green | 3.50 |

9. First

10. Second
    - Inner

> Paid

```html
<b>&amp;</b>

x
```
The end."""
LONG = "A line.\n\n" * 60
SELECT = """(root, word) => {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && !walker.currentNode.data.includes(word));
  const node = walker.currentNode;
  const start = node.data.indexOf(word);
  getSelection().setBaseAndExtent(node, start, node, start + word.length);
}"""
AT_END = "chat.scrollTop > 0 && chat.scrollHeight - chat.scrollTop - chat.clientHeight <= 1"
TWO_FRAMES = "new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))"

pytestmark = one_backend


def selected(page):
    return page.evaluate("getSelection().toString()")


def wait_until_at_end(page):
    page.wait_for_function(f"() => {AT_END}")


def test_an_answer_is_the_same_markdown_whether_it_streams_or_comes_whole(page):
    begin_answer(page)
    text = page.locator(".assistant .text")
    # Each cut leaves a block that the next piece changes.
    cuts = [RICH.index(mark) for mark in ("wo**", "|:--", "| 3.50", ". Second", "x\n```")]
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        with page.expect_response("**/markdown") as parsed:
            stream(page, RICH[start:end])
    end_answer(page)
    expect(text).to_contain_text("The end.")
    assert "Invoice" not in parsed.value.request.post_data
    expect(text.get_by_role("heading")).to_have_text("Invoice")
    expect(text.locator("strong")).to_have_text("two")
    assert text.get_by_role("cell").all_inner_texts() == ["Tea\ngreen", "3.50"]
    expect(text.get_by_role("cell").last).to_have_css("text-align", "right")
    expect(text.locator("ol[start='9'] > li")).to_have_count(2)
    assert text.locator("pre").inner_text() == "<b>&amp;</b>\n\nx"
    streamed = text.inner_html()

    page.reload()
    expect(text).to_have_text(RICH)  # Parsing needs the key.
    unlock(page)
    expect(text).to_have_js_property("innerHTML", streamed)


def test_nothing_in_an_answer_runs_or_loads(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    html = [
        "<script>window.ran = 1</script>",
        '<img src="/bait" onerror="window.ran = 1">',
        '<iframe src="/bait"></iframe><style>@import "/bait";</style>',
        "[run](javascript:window.ran=1)",
        "[name]: /bait",
    ]
    links = f"![*Cat*](/bait) [Shop]({server.url}/bait) <{server.url}/bait>"
    text = answer(page, "\n\n".join([*html, links]))
    shown_links = f"Cat (/bait) Shop ({server.url}/bait) {server.url}/bait"
    expect(text.locator("p")).to_have_text([*html, shown_links])
    expect(text.locator(":not(p, em, small)")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert [url for url in urls if "bait" in url] == []


def test_a_long_answer_is_parsed_in_parts_and_what_is_refused_stays_as_text(page):
    paragraphs = f"**Bold** {'word ' * 2000}\n\n" * 8
    expect(answer(page, paragraphs).locator("strong")).to_have_count(8)
    deep = ">" * 200 + " Deep"
    expect(answer(page, deep)).to_have_text(deep)
    endless = answer(page, "```\n" + "0123456789\n" * 7000 + "The end")
    expect(endless).to_contain_text("The end")
    assert endless.text_content().replace("\n", "") == "0123456789" * 7000 + "The end"


def test_an_answer_is_plain_text_while_it_cannot_be_parsed(page):
    page.route("**/markdown", lambda route: route.fulfill(status=429))
    text = answer(page, "**Red**")
    expect(text).to_have_text("**Red**")
    page.unroute("**/markdown")
    expect(text.locator("strong")).to_have_text("Red")


def test_a_selection_survives_streaming(page):
    text = page.locator(".assistant .text")
    begin_answer(page)
    stream(page, "Let me think", "reasoning")
    page.get_by_text("Thinking…").click()
    page.locator(".thought").evaluate(SELECT, "me")
    stream(page, " again", "reasoning")
    stream(page, "- The boat is **very")
    expect(text).to_contain_text("very")
    assert selected(page) == "me"

    text.evaluate(SELECT, "boat")
    stream(page, " red**\n\n- The sky is *light")
    expect(text.locator("strong")).to_have_text("very red")
    assert selected(page) == "boat"

    # The selected word is about to move into an element of its own, which has to wait.
    text.evaluate(SELECT, "light")
    with page.expect_response("**/markdown"):
        stream(page, " blue*")
    with page.expect_response("**/markdown"):
        stream(page, ".")
    end_answer(page)
    assert selected(page) == "light"
    page.get_by_label("Message").click()
    expect(text.locator("li").last).to_have_text("The sky is light blue.")


def test_copy_gives_the_answers_markdown_with_or_without_the_clipboard_api(page):
    box = page.get_by_label("Message")
    for source in (RICH, "*Plain* HTTP"):
        answer(page, source)
        button = page.locator(".assistant").last.get_by_role("button")
        button.click()
        expect(button).to_have_text("Copied")
        box.press("ControlOrMeta+v")
        expect(box).to_have_value(source)
        page.evaluate("delete Navigator.prototype.clipboard")


def test_the_view_keeps_the_end_of_the_chat_unless_the_reader_scrolls_up(page):
    text = page.locator(".assistant .text").last
    give(page, "drop", data_uri(draw_image(63, 256, 256)))
    begin_answer(page)
    stream(page, LONG + "One")
    expect(text).to_contain_text("One")
    choose(page, ("a.png", PNG))
    expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 128)
    stream(page, "\n\nTwo")
    expect(text).to_contain_text("Two")
    wait_until_at_end(page)

    page.locator("#chat").evaluate("chat => chat.scrollTo(0, 100)")
    stream(page, "\n\nThree")
    expect(text).to_contain_text("Three")
    end_answer(page)
    page.evaluate(TWO_FRAMES)
    expect(page.locator("#chat")).to_have_js_property("scrollTop", 100)

    assert page.evaluate(UNTIL_STORED, 2)
    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 256)
    expect(page.get_by_label("API key")).to_be_visible()
    wait_until_at_end(page)
    unlock(page)
    expect(text.locator("p")).to_have_count(63)
    wait_until_at_end(page)
