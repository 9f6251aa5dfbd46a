"""Tests stored responses through OpenAI's client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from bench.harness.inputs import data_uri, draw_image, user
from bench.harness.server import Server, foveal
from frontends._storage.responses import Item, ResponseStore
from tests.frontends.openai.sdk import connect

OPTIONS = {"model": "tiny", "temperature": 0, "extra_body": {"regex": "[a-z]{6}"}}


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def turn(seed, text="What?"):
    frame = {
        "type": "input_image",
        "image_url": data_uri(draw_image(seed, 64, 64)),
        "detail": "low",
    }
    return user(frame, {"type": "input_text", "text": text})


def test_a_continued_response_is_the_reply_to_the_whole_conversation(client):
    first = client.responses.create(input=turn(1), instructions="Not kept.", **OPTIONS)
    *_, last = client.responses.create(
        input=turn(2), previous_response_id=first.id, stream=True, **OPTIONS
    )
    second = last.response
    [reference] = [{"type": "item_reference", "id": item.id} for item in first.output]
    for earlier in (first.output[0], reference):
        whole = client.responses.create(input=[*turn(1), earlier, *turn(2)], **OPTIONS)
        assert (whole.output_text, whole.usage.input_tokens) == (
            second.output_text,
            second.usage.input_tokens,
        )
    assert second.previous_response_id == first.id
    assert client.responses.retrieve(second.id) == second

    client.responses.delete(first.id)
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="expired"):
            call(first.id)
    items = client.responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.role for item in items] == ["user", "assistant", "user"]
    assert client.responses.create(
        input="And?", previous_response_id=second.id, **OPTIONS
    ).output_text


def test_input_tokens_are_counted_as_the_response_would_count_them(client):
    first = client.responses.create(input=turn(1), **OPTIONS)
    request = {"input": turn(2), "previous_response_id": first.id, "instructions": "Be brief."}
    counted = client.responses.input_tokens.count(model="tiny", **request)
    assert counted.input_tokens == client.responses.create(**request, **OPTIONS).usage.input_tokens


def test_cancelling_and_compacting_say_what_to_do_in_their_place(client):
    response = client.responses.create(input="Hi", **OPTIONS)
    with pytest.raises(openai.BadRequestError, match="close the request's connection"):
        client.responses.cancel(response.id)
    with pytest.raises(openai.BadRequestError, match="use truncation"):
        client.responses.compact(model="tiny", previous_response_id=response.id)


def test_nothing_is_stored_without_store(client):
    response = client.responses.create(input="Hi", store=False, **OPTIONS)
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        client.responses.create(input="And?", previous_response_id=response.id, **OPTIONS)
    with pytest.raises(openai.NotFoundError, match=r"input\[0\]\.id"):
        client.responses.create(input=[{"id": response.output[0].id}], **OPTIONS)


def test_requests_with_one_id_do_not_replace_each_other(client):
    named = {"extra_headers": {"x-request-id": "a/b"}, **OPTIONS}
    with ThreadPoolExecutor() as pool:
        responses = list(
            pool.map(lambda n: client.responses.create(input=turn(n), **named), range(4))
        )
    assert len({response.id for response in responses}) == 4
    assert [client.responses.retrieve(response.id) for response in responses] == responses


def test_an_item_that_is_sent_again_is_listed_each_time_and_outlasts_its_copies(client):
    [answer] = client.responses.create(input="Hi", **OPTIONS).output
    question = {"role": "user", "content": "And?"}
    again = client.responses.create(input=[question, answer, question, answer, question], **OPTIONS)
    assert len(list(client.responses.input_items.list(again.id, limit=2))) == 5
    client.responses.delete(again.id)
    assert client.responses.create(input=[question, {"id": answer.id}, question], **OPTIONS)


def test_a_conversation_goes_on_past_the_context_and_stores_only_what_was_seen(client):
    options = {"instructions": "Be brief.", "max_output_tokens": 8, **OPTIONS}
    previous_id = None
    headers = []
    for seed in range(14):
        raw = client.responses.with_raw_response.create(
            input=turn(seed, "a" * 500),
            previous_response_id=previous_id,
            truncation="auto",
            **options,
        )
        headers.append(raw.headers.get("x-dropped-input", ""))
        response = raw.parse()
        previous_id = response.id
    assert 1 <= sum("history[0]" in header for header in headers) <= 4
    seen = list(client.responses.input_items.list(response.id, order="asc"))
    assert len(seen) < 16
    whole = client.responses.create(input=seen, **options)
    assert (whole.output_text, whole.usage.input_tokens) == (
        response.output_text,
        response.usage.input_tokens,
    )


def test_each_key_has_its_own_responses_and_they_expire(tiny_vlm):
    settings = {"model": tiny_vlm, "served_model_name": "tiny", "response_store_seconds": 2}
    with Server([*foveal(), str(tiny_vlm), "--api-key", "sesame", "other"], settings) as server:
        with connect(server.wait_until_ready()) as client:
            path = f"/v1/responses/{client.responses.create(input='Hi', **OPTIONS).id}"

        def status(key):
            return server.http.get(path, headers={"authorization": f"Bearer {key}"}).status_code

        assert (status("sesame"), status("other")) == (200, 404)
        server.wait_until(lambda: status("sesame") == 404)


def test_the_store_counts_a_shared_item_once_and_evicts_the_oldest():
    store = ResponseStore(max_bytes=100_000, max_seconds=60)
    items = [Item.of({"id": f"item{n}", "content": "a" * 20_000}) for n in range(8)]
    for count in range(3, 9):
        assert store.begin(f"r{count}", items[count - 3 : count])
        assert store.finish(f"r{count}", [], b"{}")
        assert store.num_bytes <= 100_000
    assert [count for count in range(3, 9) if store.get(f"r{count}")] == [7, 8]
    assert (store.get_item("item3"), store.get_item("item4")) == (None, items[4])
    assert not store.begin("huge", items)
    store.begin("cancelled", items[-1:])
    store.abandon("cancelled")
    store.remove("r7")
    store.remove("r8")
    assert store.num_bytes == 0
