import json
import tracemalloc

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import InvalidRequestError, Settings
from frontends._server.json_meter import JsonMeter
from tests.frontends.wire import PATH, Http1, body

TEXT = st.text('\\"[]{},a', max_size=6)
JSON = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=20,
)


def measure(value):
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measure(item) for item in (value.values() if isinstance(value, dict) else value)]
    return max(len(value), 1) + sum(n for n, _ in inner), 1 + max((d for _, d in inner), default=0)


@given(JSON, st.integers(1, 9))
def test_the_gauge_counts_exactly_however_the_body_is_cut(value, size):
    data, gauge = json.dumps(value).encode(), JsonMeter()
    for start in range(0, len(data), size):
        gauge.feed(data[start : start + size])
    assert (gauge.num_elements, gauge.max_depth) == measure(value)


@pytest.mark.parametrize("size", [7, 4093])
def test_the_digits_of_long_numbers_are_counted(size):
    data = json.dumps([int("7" * 4000)] * 10 + [2**64, "7" * 4000]).encode()
    gauge = JsonMeter()
    for start in range(0, len(data), size):
        gauge.feed(data[start : start + size])
    assert (gauge.num_elements, gauge.num_long_digits) == (12, 10 * (4000 // 64 * 64))
    with pytest.raises(InvalidRequestError, match="digits"):
        gauge.check(Settings(max_json_elements=30_000))


def estimate(data):
    gauge = JsonMeter()
    for start in range(0, len(data), 4093):
        gauge.feed(data[start : start + 4093])
    return gauge.parsed_bytes


@pytest.mark.parametrize(
    "data",
    [
        *(
            f"[{','.join([item] * 5000)}]"
            for item in ("{}", "[]", "[[0]]", "1.5", "1" * 18, '"ab"', '"😀a"', '{"é":{"é":1e3}}')
        ),
        json.dumps({f"{number}": 1.5 for number in range(5462)}),  # just after the table has grown
        *(f'["{"a" * 10**5}{end}"]' for end in ("", "é", "😀", "€😀", "\\/", "\\ud83d\\ude00")),
    ],
    ids=lambda data: data[-16:],
)
def test_the_gauge_gives_at_least_what_parsing_allocates(data):
    data = data.encode()
    tracemalloc.start()
    try:
        msgspec.json.decode(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= estimate(data) <= 5 * peak


def test_an_emoji_in_the_question_does_not_make_the_image_count_more():
    data = json.dumps(["😀\n", "a" * 10**6, "😀"]).encode()
    assert estimate(data) < 1.1 * len(data)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"", 400, "not a JSON object"),
        (b"[]", 400, "not a JSON object"),
        (b'{"messages": "\xff"}', 400, "not a JSON object"),
        (b'{"a": 1e999}', 400, "not a JSON object"),
        (b"[" * 100_000, 400, "nests deeper than 64"),
        (b"[" + b"[]," * 100_000, 400, "over 50,000 values"),
        (b" " * (4 * 2**20 + 1), 413, "max_body_bytes"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(server, content, status, words):
    for form in (content, iter([content])):  # with a length, and chunked
        response = server.http.post(PATH, content=form)
        assert response.status_code == status
        assert words in response.json()["error"]["message"]


def test_a_body_too_large_is_refused_from_its_header(server):
    with Http1(server, bytes(5 * 2**20)) as request:
        assert request.status() == 413


def test_a_body_saved_on_windows_is_read(server):
    content = json.dumps(body(), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert server.http.post(PATH, content=content).status_code == 200
