"""A light client for chat completions, which runs on the benchmark's event loop.

It shares the machine with the server, so it must cost little.
"""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11
import msgspec


@dataclass
class TimedReply:
    """A server's reply so far, with the time at which each chunk of tokens arrived."""

    sent_at: float = field(default_factory=time.monotonic)
    status: int = 0
    text: str = ""
    chunk_times: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    error: dict[str, Any] | None = None

    @property
    def ttft(self) -> float:
        """Return the time to first token, in seconds."""
        return self.chunk_times[0] - self.sent_at

    def add_event(self, document: bytes) -> None:
        """Take in the JSON of one streamed event, or of a whole reply that was not streamed."""
        event = msgspec.json.decode(document)
        self.usage = event.get("usage") or self.usage
        self.error = event.get("error")
        for choice in event.get("choices", ()):
            message = choice.get("delta") or choice.get("message") or {}
            content = message.get("content")
            # Some servers announce the role before they have computed anything, so a chunk with
            # no text counts only if it ends a reply that has had none.
            if content or (choice.get("finish_reason") and not self.chunk_times):
                self.text += content or ""
                self.chunk_times.append(time.monotonic())


def gaps(times: list[float]) -> list[float]:
    """Return the seconds from each of the times to the next."""
    return [later - earlier for earlier, later in pairwise(times)]


async def send_chat(
    url: str, messages: object, num_tokens: int, *, into: TimedReply | None = None, **fields: object
) -> TimedReply:
    """Ask for a greedy, streamed reply of exactly `num_tokens` tokens, and return whatever comes.

    `fields` add to the request's fields, or replace them. A caller that passes `into` can watch
    the reply arrive there.
    """
    request = {
        "messages": messages,
        "max_tokens": num_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = msgspec.json.encode(request | fields)
    address = urlsplit(url)
    is_https = address.scheme == "https"
    port = address.port or (443 if is_https else 80)

    reply = into or TimedReply()
    reader, writer = await asyncio.open_connection(address.hostname, port, ssl=is_https)
    try:
        connection = h11.Connection(h11.CLIENT)
        head = _request_head(address, len(body))
        writer.write(connection.send(head) + connection.send(h11.Data(body)))
        await _read_response(connection, reader, reply)
    finally:
        writer.close()
    return reply


async def complete_chat(
    url: str, messages: object, num_tokens: int = 1, **fields: Any
) -> TimedReply:
    """Send a chat as `send_chat` does, and raise unless the reply has all its tokens."""
    reply = await send_chat(url, messages, num_tokens, **fields)
    if reply.usage.get("completion_tokens") != num_tokens:
        raise RuntimeError(f"expected {num_tokens} tokens, got {reply}")
    return reply


async def disconnect(requests: list[asyncio.Task[TimedReply]]) -> None:
    """Hang up on requests, which must all still be running."""
    for request in requests:
        was_running = request.cancel()
        if not was_running:
            raise RuntimeError(f"a request ended before it was dropped: {request.result()}")
    await asyncio.wait(requests)


def _request_head(address: SplitResult, content_length: int) -> h11.Request:
    path = address.path.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    headers = [
        ("host", address.netloc),
        ("content-length", str(content_length)),
        ("content-type", "application/json"),
    ]
    return h11.Request(method="POST", target=path, headers=headers)


async def _read_response(
    connection: h11.Connection, reader: asyncio.StreamReader, reply: TimedReply
) -> None:
    unparsed = b""
    while True:
        event = connection.next_event()
        if isinstance(event, h11.EndOfMessage):
            break
        if event is h11.NEED_DATA:
            connection.receive_data(await reader.read(65536))
        elif isinstance(event, h11.Response):
            reply.status = event.status_code
        elif isinstance(event, h11.Data):
            *lines, unparsed = (unparsed + event.data).split(b"\n\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    reply.add_event(line.removeprefix(b"data: "))
    # A body that is not a stream of events is one JSON document.
    if unparsed:
        reply.add_event(unparsed)
