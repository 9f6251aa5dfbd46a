from tests.frontends.wire import PATH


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
