import pytest

from bench.inputs import data_uri, image_part, picture, user
from tests.frontends.wire import PATH


@pytest.mark.parametrize("stream", [False, True])
def test_a_header_and_the_log_say_what_was_scaled_down(server, stream):
    def ask(count):
        parts = [image_part(data_uri(picture(1, 128, 96)), "high")] * count
        body = {"messages": user(*parts), "max_tokens": 1, "stream": stream}
        return server.http.post(PATH, json=body).raise_for_status().headers.get("x-scaled-media")

    assert ask(1) is None
    assert ask(30).startswith("messages[0].content[0]=144x144, messages[0].content[1]=")
    assert "Scaled down to fit: messages[0].content[0] to 144x144" in server.log()


def test_half_of_a_character_becomes_a_replacement_mark(server):
    def tokens(text):
        return server.http.post("/tokenize", content=f'{{"prompt": "{text}"}}').json()["tokens"]

    assert tokens(r"\ud83d\ude00 \\ud83d \ud83d \uDE00") == tokens(r"😀 \\ud83d � �")


def test_a_switch_that_is_off_and_a_clients_notes_are_accepted(server):
    message = {"role": "user", "content": "Hi", "prefix": False, "additional_kwargs": {"a": 1}}
    body = {"messages": [message], "max_tokens": 1, "response_format": {"strict": False}}
    assert server.http.post(PATH, json=body).status_code == 200
    refused = server.http.post(PATH, json=body | {"messages": [message | {"prefix": True}]})
    assert refused.json()["error"]["param"] == "messages[0].prefix"
