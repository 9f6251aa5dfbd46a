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
    assert "Scaled down to fit the context: messages[0].content[0] to 144x144" in server.log()
