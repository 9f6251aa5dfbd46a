"""A light chat client. It shares the machine with the server, so it must cost little."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import h11
import msgspec


@dataclass
class Reply:
    sent: float
    status: int = 0
    text: str = ""
    times: list[float] = field(default_factory=list)  # when each chunk of tokens came
    usage: dict[str, Any] = field(default_factory=dict)
    error: dict[str, Any] | None = None

    @property
    def first_token(self) -> float:
        return self.times[0] - self.sent

    def read(self, document: bytes) -> None:
        event = msgspec.json.decode(document)
        self.usage = event.get("usage") or self.usage
        self.error = event.get("error")
        for choice in event.get("choices", ()):
            content = (choice.get("delta") or choice.get("message") or {}).get("content")
            # Some servers announce the role before they have computed anything.
            if content or (choice.get("finish_reason") and not self.times):
                self.text += content or ""
                self.times.append(time.monotonic())


async def chat(
    url: str, messages: object, tokens: int, *, into: Reply | None = None, **fields: object
) -> Reply:
    """A greedy reply of exactly `tokens` tokens. `into` lets the caller watch it arrive."""
    request = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    body, address = msgspec.json.encode(request | fields), urlsplit(url)
    reply = into or Reply(time.monotonic())
    secure = address.scheme == "https"
    reader, writer = await asyncio.open_connection(
        address.hostname, address.port or (443 if secure else 80), ssl=secure
    )
    try:
        http = h11.Connection(h11.CLIENT)
        headers = [("host", address.netloc), ("content-length", str(len(body)))]
        headers.append(("content-type", "application/json"))
        path = address.path.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
        head = h11.Request(method="POST", target=path, headers=headers)
        writer.write(http.send(head) + http.send(h11.Data(body)))
        pending = b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(65536))
            elif isinstance(event, h11.Response):
                reply.status = event.status_code
            elif isinstance(event, h11.Data):
                *lines, pending = (pending + event.data).split(b"\n\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        reply.read(line[6:])
        if pending:
            reply.read(pending)
    finally:
        writer.close()
    return reply


async def drop(tasks: list[asyncio.Task[Reply]]) -> None:
    """Hang up on requests, which must all still be running."""
    for task in tasks:
        if not task.cancel():
            raise RuntimeError(f"a request ended before it was dropped: {task.result()}")
    await asyncio.wait(tasks)


async def answer(url: str, messages: object, tokens: int = 1, **fields: Any) -> Reply:
    """As `chat`, but anything less than the full reply is an error."""
    reply = await chat(url, messages, tokens, **fields)
    if reply.usage.get("completion_tokens") != tokens:
        raise RuntimeError(f"expected {tokens} tokens, got {reply}")
    return reply
