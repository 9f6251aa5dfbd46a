import base64
import random
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from media import MediaError, MediaTooLarge, Policy
from media._sources.data_uri import CHUNK_SIZE, decode_data_uri
from tests.media.samples import data_uri

SPELLINGS = {
    "plain": lambda data: data_uri(data),
    "charset": lambda data: data_uri(data, "image/png;charset=utf-8"),
    "charset last": lambda data: data_uri(data).replace("base64,", "base64;charset=utf-8,", 1),
    "no type": lambda data: data_uri(data, ""),
    "audio": lambda data: data_uri(data, "audio/webm; codecs=opus"),
    "recorder": lambda data: data_uri(data, "video/webm;codecs=vp8,opus"),
    "quoted codecs": lambda data: data_uri(data, 'video/mp4; codecs="avc1.42E01E, mp4a.40.2"'),
    "upper case": lambda data: "DATA:IMAGE/PNG;BASE64," + base64.b64encode(data).decode(),
    "surrounding space": lambda data: f" {data_uri(data)}\n",
    "lines": lambda data: "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "no padding": lambda data: data_uri(data).rstrip("="),
    "url-safe": lambda data: "data:;base64," + base64.urlsafe_b64encode(data).decode(),
    "escaped base64": lambda data: "data:;base64," + quote(base64.encodebytes(data), safe=""),
    "escaped bytes": lambda data: "data:image/png," + quote(data),
}


@pytest.mark.anyio
@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_every_spelling_is_accepted_right_up_to_the_limit(spelling, make_loader):
    data = random.Random(0).randbytes(2 * CHUNK_SIZE + 2)
    uri = SPELLINGS[spelling](data)
    assert await make_loader(max_media_bytes=len(data)).read(uri) == data
    with pytest.raises(MediaTooLarge, match="max_media_bytes"):
        await make_loader(max_media_bytes=len(data) - 1).read(uri)


@pytest.mark.parametrize("kind", ["", "text/plain;codecs=a"])
def test_a_comma_ends_the_header_of_data_that_is_not_base64(kind):
    assert decode_data_uri(f"data:{kind},a,b;c", Policy()) == b"a,b;c"
    assert decode_data_uri("data:,a;codecs=b;base64,c", Policy()) == b"a;codecs=b;base64,c"


@pytest.mark.parametrize("gap", range(16))
def test_escapes_and_padding_may_straddle_blocks(gap):
    uri = "data:;base64," + " " * (CHUNK_SIZE - gap) + "%2B%2Fw%3D"
    assert decode_data_uri(uri, Policy()) == b"\xfb\xfc"


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:;base64,ab!d", "not valid base64"),
        ("data:;base64,abcde", "not valid base64"),
        ("data:;base64,YQ==YQ==", "not valid base64"),
        ("data:;base64,YQ==" + " " * CHUNK_SIZE + "YQ==", "not valid base64"),
        ("data:;base64,ab\ud800d", "not ASCII"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_bad_uris_say_why(uri, cause):
    with pytest.raises(MediaError, match=cause):
        decode_data_uri(uri, Policy())


@given(st.binary(max_size=200), st.sampled_from(list(SPELLINGS)))
def test_any_bytes_survive_any_spelling(data, spelling):
    uri = SPELLINGS[spelling](data)
    assert decode_data_uri(uri, Policy()) == data
