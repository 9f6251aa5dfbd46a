"""The route that parses an answer, and the limits on its work."""

import threading
from types import SimpleNamespace

import anyio
import anyio.from_thread
import pytest

from engine import TooLargeError
from frontends._playground import markdown, markdown_route
from frontends._playground.markdown_route import PATH


def test_the_route_gives_each_block_with_its_line_and_logs_only_failures(server):
    quiet = server.http.post(PATH, json={"text": "# Hi\n\n3. a"})
    item = {"tag": "li", "children": [{"tag": "p", "children": ["a"]}]}
    assert quiet.json()["blocks"] == [
        {"line": 0, "element": {"tag": "h1", "children": ["Hi"]}},
        {"line": 2, "element": {"tag": "ol", "children": [item], "start": 3}},
    ]
    assert (
        server.http.post(PATH, json={"text": "a"}, headers={"authorization": ""}).status_code == 401
    )
    assert server.http.post(PATH, json={"text": "a" * 70_000}).status_code == 413
    refused = server.http.post(PATH, json={"text": 1})
    assert refused.json()["error"]["param"] == "text"
    server.wait_until(lambda: refused.headers["x-request-id"] in server.log())
    assert quiet.headers["x-request-id"] not in server.log()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (">" * 200 + "a", "nested too deeply"),
        ("*" * 200 + "a" + "*" * 200, "nested too deeply"),
        ("|a" * 1000 + "\n" + "|-" * 1000 + "\n" + "a\n" * 1000, "too many elements"),
    ],
    ids=["quotes", "emphasis", "table"],
)
def test_a_tree_that_is_too_large_is_refused(monkeypatch, text, cause):
    monkeypatch.setattr(markdown, "_MAX_CPU_SECONDS", 600)
    with pytest.raises(TooLargeError, match=cause):
        markdown.parse_blocks(text)


def test_a_slow_parse_is_given_up(monkeypatch):
    monkeypatch.setattr(markdown, "_MAX_CPU_SECONDS", 0.02)
    with pytest.raises(TooLargeError, match="too long to parse"):
        markdown.parse_blocks("![" * 30_000)


@pytest.mark.anyio
async def test_texts_are_parsed_off_the_event_loop_and_one_at_a_time(monkeypatch):
    started = anyio.Event()
    release = threading.Event()
    texts = []

    def held_parse(text):
        texts.append(text)
        anyio.from_thread.run_sync(started.set)
        assert release.wait(60)
        return []

    async def read_json(request, stack):
        return {"text": "a"}

    monkeypatch.setattr(markdown_route, "parse_blocks", held_parse)
    request = SimpleNamespace(state=SimpleNamespace(bodies=SimpleNamespace(read_json=read_json)))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(markdown_route.markdown, request)
        tasks.start_soon(markdown_route.markdown, request)
        await started.wait()
        await anyio.wait_all_tasks_blocked()
        num_waiting = markdown_route._thread_limiter().statistics().tasks_waiting
        release.set()
    assert num_waiting == 1
    assert texts == ["a", "a"]
