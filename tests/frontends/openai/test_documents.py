"""Tests documents over HTTP, under bare hypercorn, whose workers are daemons."""

from bench.harness.inputs import user
from tests.frontends.openai.sdk import connect, refusal
from tests.frontends.wire import PATH, Http1, body
from tests.media.documents import drawing, pdf, renderers, slow
from tests.media.samples import data_uri

THREE = pdf(*map(drawing, (1, 2, 3)))


def test_each_way_to_send_a_pdf_gives_the_same_reply(server, origin):
    some_pages = {"pages": "1,3", "detail": "low"}
    uri = data_uri(THREE)
    two = {"file_data": data_uri(pdf(drawing(1), drawing(3))), "detail": "low"}
    options = {"model": "tiny", "temperature": 0, "extra_body": {"regex": "[a-z]{12}"}}
    with connect(server) as client:
        chats = [
            client.chat.completions.create(messages=user(part), **options)
            for part in (
                {"type": "file", "file": two},
                {"type": "file", "file": {"filename": "a.pdf", "file_data": uri, **some_pages}},
                {"type": "image_url", "image_url": {"url": uri, **some_pages}},
            )
        ]
        responses = [
            client.responses.create(
                input=user({"type": "input_file", **source, **some_pages}), **options
            )
            for source in (
                {"filename": "a.pdf", "file_data": uri},
                {"file_url": origin.serve(THREE)},
            )
        ]
    replies = {(chat.choices[0].message.content, chat.usage.prompt_tokens) for chat in chats}
    assert len(replies) == 1
    assert {(reply.output_text, reply.usage.input_tokens) for reply in responses} == replies
    counted = server.http.post(
        "/tokenize", json=body([{"type": "file", "file": uri, **some_pages}])
    )
    assert counted.json()["page_counts"] == [3]


def test_a_document_that_does_not_fit_or_open_gets_a_400(server):
    long = {"type": "file", "file": {"file_data": data_uri(pdf(*[drawing(1)] * 200))}}
    reply = server.http.post(PATH, json=body([long]))
    assert reply.status_code == 400
    assert all(words in reply.json()["error"]["message"] for words in ("200 pages", "`pages`"))
    for part in ({"file_data": data_uri(THREE[:99])}, {"file_id": 1}, {}):
        request = {"input": user({"type": "input_file", **part})}
        assert refusal(server, "/v1/responses", request).startswith("input[0].content[0]")


def test_hanging_up_kills_the_process_that_draws(server):
    def cpu_seconds():
        return {process: process.cpu_times().user for process in renderers(worker)}

    worker = server.worker()
    before = cpu_seconds()
    with Http1(server, body([{"type": "file", "file": data_uri(slow())}])) as request:
        request.upload()
        server.wait_until(lambda: sum(cpu_seconds().values()) > sum(before.values()) + 0.3)
        renderer, _ = max(cpu_seconds().items(), key=lambda pair: pair[1] - before.get(pair[0], 0))
        assert server.http.post(PATH, json=body()).status_code == 200
    server.wait_until(lambda: not renderer.is_running(), 20)
