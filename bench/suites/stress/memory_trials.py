"""Trials of a server under pressure, which run one after another on the benchmark's event loop.

Some check that its resident memory stays near `media_memory_bytes`. The others check that a small
request is still served promptly beside requests that have stalled.
"""

import asyncio
import itertools
import math
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import msgspec
import smg_grpc_proto
from tqdm import tqdm

from bench.harness.client import send_chat
from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.ports import reserve_port
from bench.harness.report import Row, row
from bench.harness.resident_memory import ProcessMemory
from bench.harness.server import Server, hypercorn
from bench.suites.stress.image_host import MIB, black_png, encode_image, file_data_uri, serve_images
from bench.suites.stress.probes import (
    ABORT_METHOD,
    CHANNEL_OPTIONS,
    GENERATE_METHOD,
    HEALTH_METHOD,
    LIVENESS_REQUEST,
    ProbeProcess,
    probe_grpc,
)
from bench.suites.stress.raw_requests import LONG_REQUEST_BODY, request_head

_MEMORY_BUDGET = 512 * MIB
_CLIENT_TIMEOUT = 20
_STATUS_LINE_BYTES = len(b"HTTP/1.1 200")

_protos: Any = smg_grpc_proto.vllm_engine_pb2


async def run(model: Path, worker: str) -> list[Row]:
    """Run every trial against one new server."""
    grpc_port = reserve_port()
    settings = {
        "model": model,
        "allowed_media_domains": "127.0.0.1",
        "fetch_timeout": 300,
        "media_memory_bytes": _MEMORY_BUDGET,
        "client_timeout": _CLIENT_TIMEOUT,
        "grpc_port": grpc_port,
    }
    rows = []
    with Server(hypercorn(worker), settings) as server:
        async with serve_images() as image_host_url:
            server.wait_until_ready()
            trials = _Trials(server, f"127.0.0.1:{grpc_port}", image_host_url)
            # What the server loads at first use must not count as growth.
            await trials.time_small_request()
            for trial in tqdm(trials.all(), "Memory and fairness", unit="trial"):
                rows += await trial()
                await trials.wait_until(lambda metrics: not metrics["media_bytes_held"])
        rows.append(row("tracebacks under pressure", server.log().count("Traceback"), at_most=0))
    return rows


class _Trials:
    """The trials against one server. Each is a method that returns its figures."""

    def __init__(self, server: Server, grpc_address: str, image_host_url: str) -> None:
        self._server = server
        self._grpc_address = grpc_address
        self._image_host_url = image_host_url
        self._memory = ProcessMemory(server.worker().pid)
        self._seeds = itertools.count()
        self._idle_bytes: int | None = None

    def all(self) -> list[Callable[[], Awaitable[list[Row]]]]:
        """Return the trials in their order: first those of memory, then those of fairness."""
        return [
            self._thin_images,
            self._large_images_together,
            self._bodies_of_empty_objects,
            self._large_grpc_calls,
            self._stalled_urls,
            self._stalled_uploads,
            self._stalled_grpc_calls,
            self._slow_clients,
        ]

    async def wait_until(self, condition: Callable[[dict[str, float]], object]) -> None:
        """Wait until `condition` holds for the server's metrics, without blocking the loop."""
        await asyncio.to_thread(self._server.wait_until, lambda: condition(self._server.metrics()))

    async def time_small_request(self) -> float:
        """Return the seconds for one image by URL and one inline, or infinity if it is refused."""
        seed = next(self._seeds)
        start = time.monotonic()
        by_url = image_part(f"{self._image_host_url}/{seed}/0")
        inline = image_part(data_uri(draw_image(seed, 320, 240)))
        if await self._status_of(by_url, inline) != 200:
            return math.inf
        return time.monotonic() - start

    async def _thin_images(self) -> list[Row]:
        """Send two images that are one pixel wide or high, which must be refused at once."""
        rows: list[Row] = []
        tall = image_part(file_data_uri(black_png(1, 170_000_000)))
        wide = image_part(file_data_uri(black_png(170_000_000, 1)))
        with self._record_peak("1 x 170,000,000", rows):
            start = time.monotonic()
            statuses = [await self._status_of(tall), await self._status_of(wide)]
        seconds = (time.monotonic() - start) / 2 if statuses == [400, 400] else math.inf
        rows.append(row("1 x 170,000,000: refused in, s", seconds, at_most=1))
        return rows

    async def _large_images_together(self) -> list[Row]:
        """Send large uploads, large downloads and images with many pixels, 32 at once."""
        translucent = draw_image(0, 4000, 4000).convert("RGBA")
        translucent.putalpha(200)
        urls = [
            file_data_uri(encode_image(draw_image(1, 2000, 1500), "JPEG") + bytes(30 * MIB)),
            f"{self._image_host_url}/1/{60 * MIB}",
            file_data_uri(encode_image(translucent, "PNG", compress_level=1)),
            file_data_uri(encode_image(translucent, "WEBP", method=0)),
        ]
        chats = [msgspec.json.encode(user(image_part(url))) for url in urls] * 8
        rows: list[Row] = []
        with self._record_peak("uploads, downloads and images", rows):
            statuses = await asyncio.gather(*(self._post_until_admitted(chat) for chat in chats))
        rows.append(row("of those 32, answered", Counter(statuses)[200], at_least=len(chats)))
        return rows

    async def _post_until_admitted(self, messages_json: bytes) -> int:
        """Send a chat, again after each 429, and return the first other status."""
        # Each has a salt of its own, so that none is served from a cache.
        body_start = b'{"max_tokens":1,"cache_salt":"%d","messages":' % next(self._seeds)
        while True:
            async with self._post(body_start, messages_json, b"}") as reader:
                _, status = (await reader.readexactly(_STATUS_LINE_BYTES)).split()
            if status != b"429":
                return int(status)
            await asyncio.sleep(1)

    async def _bodies_of_empty_objects(self) -> list[Row]:
        """Send bodies that are small as JSON but large once parsed, and whose image never comes."""
        empty_objects: list[object] = [{}] * 490_000
        part = image_part(f"{self._image_host_url}/hang") | {"cache_control": {"a": empty_objects}}
        body = msgspec.json.encode({"messages": user(part)})
        rows: list[Row] = []
        with self._record_peak("100 bodies of {}", rows):
            async with AsyncExitStack() as stack:
                readers = [await stack.enter_async_context(self._post(body)) for _ in range(100)]
                replies = [
                    asyncio.create_task(reader.read(_STATUS_LINE_BYTES)) for reader in readers
                ]

                def all_are_answered_or_waiting(metrics: dict[str, float]) -> bool:
                    num_answered = sum(1 for reply in replies if reply.done())
                    return num_answered + metrics["requests_waiting"] == len(replies)

                await self.wait_until(all_are_answered_or_waiting)
                num_waiting = self._server.metrics()["requests_waiting"]
                rows.append(row("100 bodies of {}: waiting", num_waiting, at_least=1))
                rows.append(await self._small_request_beside("100 bodies of {}"))
                for reply in replies:
                    reply.cancel()
        return rows

    async def _large_grpc_calls(self) -> list[Row]:
        """Send preprocessed tiles over gRPC, which are checked and then found to be too many."""
        tile_bytes = 3 * 48 * 48 * 4
        num_tiles = 39 * MIB // tile_bytes
        pixel_values = {
            "shape": [1, num_tiles, 3, 48, 48],
            "dtype": "float32",
            "inline": bytes(num_tiles * tile_bytes),
        }
        request = _protos.GenerateRequest(
            tokenized={"input_ids": [1]},
            mm_inputs={"pixel_values": pixel_values, "batched_keys": ["pixel_values"]},
        ).SerializeToString()

        rows: list[Row] = []
        probe = ProbeProcess(probe_grpc, self._grpc_address)
        with self._record_peak("24 calls of 39 MiB", rows):
            async with self._open_channel() as channel:
                calls = [channel.unary_unary(GENERATE_METHOD)(request) for _ in range(24)]
                await asyncio.gather(*(call.code() for call in calls))
        worst_seconds = max(probe.stop(), default=0.0)
        rows.append(row("liveness and Abort beside those, worst, s", worst_seconds, at_most=1))
        return rows

    async def _stalled_urls(self) -> list[Row]:
        """Send one request with 64 images whose URLs never answer."""
        parts = [image_part(f"{self._image_host_url}/hang?{index}") for index in range(64)]
        async with self._post(msgspec.json.encode({"messages": user(*parts)})):
            await self.wait_until(lambda metrics: metrics["requests_waiting"])
            await asyncio.sleep(1)
            return [await self._small_request_beside("64 stalled URLs")]

    async def _stalled_uploads(self) -> list[Row]:
        """Leave ten uploads unfinished, each as large as the server still takes."""
        async with AsyncExitStack() as stack:
            for num_mib in (127, 127, 127, 127, 64, 32, 16, 8, 4, 2):
                upload = self._post(b" " * (num_mib * MIB), content_length=128 * MIB)
                await stack.enter_async_context(upload)
            await asyncio.sleep(1)
            return [await self._small_request_beside("10 unfinished uploads")]

    async def _stalled_grpc_calls(self) -> list[Row]:
        """Open gRPC calls that never send their message, and time others on a second channel."""
        small_request = _protos.GenerateRequest(text="Hi", sampling_params={"max_tokens": 1})
        async with self._open_channel() as stalled_channel, self._open_channel() as channel:
            methods = [GENERATE_METHOD] * 16 + [HEALTH_METHOD] * 20
            stalled_calls = [stalled_channel.stream_stream(method)() for method in methods]
            await asyncio.sleep(0.2)
            generate_seconds, liveness_seconds, abort_seconds = await asyncio.gather(
                _time_grpc_call(channel, GENERATE_METHOD, small_request.SerializeToString()),
                _time_grpc_call(channel, HEALTH_METHOD, LIVENESS_REQUEST),
                _time_grpc_call(channel, ABORT_METHOD, b""),
            )
            for call in stalled_calls:
                call.cancel()
        control_seconds = max(liveness_seconds, abort_seconds)
        return [
            row("small call beside 16 stalled calls, s", generate_seconds, at_most=2),
            row("liveness and Abort beside 20 stalled checks, s", control_seconds, at_most=1),
        ]

    async def _slow_clients(self) -> list[Row]:
        """Time how long the server bears a client that drips its body, and one that never reads.

        The time for the second includes filling the buffers between the server and the client.
        """
        server = self._server
        start = time.monotonic()
        num_disconnects_before = server.log().count("disconnected")
        with socket.socket() as unread_socket, socket.socket() as dripping_socket:
            unread_socket.connect(("127.0.0.1", server.port))
            unread_socket.sendall(request_head(len(LONG_REQUEST_BODY)))
            dripping_socket.connect(("127.0.0.1", server.port))
            dripping_socket.sendall(request_head(MIB))
            unread_socket.sendall(LONG_REQUEST_BODY)

            status_line = _drip_until_answered(dripping_socket, start + 3 * _CLIENT_TIMEOUT)
            drip_seconds = time.monotonic() - start if status_line.endswith(b"408") else math.inf
            await self.wait_until(
                lambda _: server.log().count("disconnected") > num_disconnects_before
            )
            unread_seconds = time.monotonic() - start
        return [
            row(
                "dripping upload ended / client_timeout",
                drip_seconds / _CLIENT_TIMEOUT,
                at_most=1.25,
            ),
            row("unread reply ended / client_timeout", unread_seconds / _CLIENT_TIMEOUT, at_most=2),
        ]

    @contextmanager
    def _record_peak(self, name: str, rows: list[Row]) -> Iterator[None]:
        """Add to `rows` the server's peak memory in the block, over that before the first trial."""
        if self._idle_bytes is None:
            self._idle_bytes = self._memory.current_bytes()
        self._memory.reset_peak()
        yield
        growth = self._memory.peak_bytes() - self._idle_bytes
        rows.append(row(f"{name}: peak growth / budget", growth / _MEMORY_BUDGET, at_most=1.25))

    async def _small_request_beside(self, load_name: str) -> Row:
        seconds = await self.time_small_request()
        return row(f"small request beside {load_name}, s", seconds, at_most=1)

    async def _status_of(self, *parts: dict[str, Any]) -> int:
        reply = await send_chat(self._server.url, user(*parts), 1)
        return reply.status

    def _open_channel(self) -> Any:
        return grpc.aio.insecure_channel(self._grpc_address, CHANNEL_OPTIONS)

    @asynccontextmanager
    async def _post(
        self, *body_pieces: bytes, content_length: int | None = None
    ) -> AsyncIterator[asyncio.StreamReader]:
        """Send a raw chat request, and keep its connection open for the length of the block.

        A `content_length` greater than the body's leaves the upload unfinished.
        """
        if content_length is None:
            content_length = sum(len(piece) for piece in body_pieces)
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        try:
            writer.write(request_head(content_length))
            for piece in body_pieces:
                for offset in range(0, len(piece), MIB):
                    writer.write(piece[offset : offset + MIB])
                    await writer.drain()
            yield reader
        finally:
            writer.close()


def _drip_until_answered(connection: socket.socket, deadline: float) -> bytes:
    """Send a byte every half second, and return the start of the reply, or b"" at the deadline."""
    connection.settimeout(0.5)
    status_line = b""
    while not status_line and time.monotonic() < deadline:
        connection.sendall(b" ")
        with suppress(TimeoutError):
            status_line = connection.recv(_STATUS_LINE_BYTES)
    return status_line


async def _time_grpc_call(channel: Any, method: str, request: bytes) -> float:
    """Return the seconds that a call takes, or infinity if it fails."""
    start = time.monotonic()
    try:
        await channel.unary_unary(method)(request)
    except grpc.RpcError:
        return math.inf
    return time.monotonic() - start
