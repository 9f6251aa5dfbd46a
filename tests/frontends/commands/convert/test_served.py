"""`foveal convert --server`."""

import pytest

from engine import StartupError, UnavailableError
from frontends._commands.convert.model import served
from tests.frontends.commands.convert.pages import Page, element
from tests.frontends.commands.convert.scripted import scripted_server

NOTICE = Page().text(40, 40, "Closed today").pdf()
REPLY = element("title", (38, 38, 200, 52), "Closed today")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_page_goes_to_another_server_when_one_fails(converted, server, backend):
    with scripted_server() as other:
        other.replies = [REPLY]
        urls = [server.url, f"{other.url}/v1/"]
        assert converted(NOTICE, 503, server=urls, backend=backend) == "# Closed today"
    assert (len(server.requests), len(other.requests), converted.code) == (1, 1, 0)


def test_a_server_that_keeps_failing_ends_the_run_and_marks_no_page(converted, monkeypatch):
    monkeypatch.setattr(served, "_RETRY_SECONDS", (0, 0))
    with pytest.raises(UnavailableError, match="keeps failing: status 429, not now"):
        converted(NOTICE, 429, 429, 429)
    assert not converted.target.exists()


def test_servers_must_be_up_and_have_one_model(converted, server):
    with scripted_server() as other:
        other.model = "other"
        with pytest.raises(StartupError, match="different models: other, scripted"):
            converted(NOTICE, server=[server.url, other.url])
    with pytest.raises(StartupError, match="lists no models: ConnectError"):
        converted(NOTICE, server=[other.url])


@pytest.mark.parametrize("has_completions", [True, False])
def test_a_model_with_a_token_for_doctags_is_asked_for_them(converted, server, has_completions):
    server.has_completions = has_completions
    server.parses_tokens_in_chats = not has_completions
    assert converted(NOTICE, REPLY) == "# Closed today"
    assert server.requests[0]["skip_special_tokens"] is False


@pytest.mark.parametrize(
    ("model", "prompt", "reply", "ngram_size"),
    [
        (
            "deepseek-ai/DeepSeek-OCR",
            "<|grounding|>Convert the document to markdown.",
            "<|ref|>sub_title<|/ref|><|det|>[[38, 38, 200, 52]]<|/det|>\n## Closed\n\n"
            "<|ref|>text<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\ntoday\n\n<|ref|>te",
            30,
        ),
        (
            "baidu/Unlimited-OCR",
            "document parsing.",
            "<|det|>title [38, 38, 200, 52]<|/det|>Closed\n<|det|>text [1, 2, 3, 4]<|/det|>today",
            35,
        ),
    ],
    ids=["deepseek", "unlimited"],
)
def test_a_model_that_writes_boxes_is_asked_in_its_makers_words(
    converted, server, model, prompt, reply, ngram_size
):
    server.model = model
    server.writes_doctags = False
    server.writes_boxes = True
    assert converted(NOTICE, reply) == "## Closed\n\ntoday"
    [request] = server.requests
    assert request["messages"][0]["content"][1]["text"] == prompt
    assert request["vllm_xargs"]["ngram_size"] == ngram_size
    assert request["skip_special_tokens"] is False
