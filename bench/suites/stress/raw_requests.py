"""Holds the bytes that a stalled client sends, on a socket that the benchmark drives itself."""

import msgspec

from bench.harness.inputs import user

# The reply to this is larger than the buffers between the server and a client that never reads.
LONG_REQUEST_BODY = msgspec.json.encode(
    {
        "messages": user("Hi"),
        "n": 8,
        "stream": True,
        "max_tokens": 1000,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
)


def request_head(content_length: int) -> bytes:
    """Return the head of a chat request whose body has this many bytes."""
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n"
    return head % content_length
