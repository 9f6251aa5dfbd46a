"""Part of `stress`: resident memory against its budget, and a small request beside stalled ones."""

import asyncio
import io
import math
import multiprocessing
import socket
import struct
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import msgspec
import pybase64
import smg_grpc_proto
from tqdm import tqdm

from bench.harness.client import chat
from bench.harness.inputs import data_uri, image_part, picture, user
from bench.harness.report import Row, row
from bench.harness.server import Server, free_port, hypercorn

MIB = 1 << 20
BUDGET, PATIENCE = 512 * MIB, 20
GENERATE, ABORT = (f"/vllm.grpc.engine.VllmEngine/{name}" for name in ("Generate", "Abort"))
CHECK, LIVENESS = "/grpc.health.v1.Health/Check", b"\x0a\x08liveness"
_OWN_CONNECTION = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]

pb: Any = smg_grpc_proto.vllm_engine_pb2


async def run(model: Path, worker: str) -> list[Row]:
    port, rows = free_port(), []
    settings = {"media_memory_bytes": BUDGET, "client_timeout": PATIENCE, "grpc_port": port}
    downloads = {"allowed_media_domains": "127.0.0.1", "fetch_timeout": 300}
    with Server(hypercorn(worker), {"model": model, **downloads, **settings}) as server:
        async with await asyncio.start_server(_origin, "127.0.0.1", backlog=1024) as origin:
            root = f"http://127.0.0.1:{origin.sockets[0].getsockname()[1]}"
            trials = Trials(server.wait_until_ready(), f"127.0.0.1:{port}", root)
            await trials.small_request()  # what is loaded at first use is no growth
            for trial in tqdm(trials.all(), "Memory and fairness", unit="trial"):
                rows += await trial()
                await trials.until(lambda held: not held)
        return [*rows, row("tracebacks under pressure", server.log().count("Traceback"), at_most=0)]


class Trials:
    def __init__(self, server: Server, address: str, origin: str) -> None:
        self._server, self._address, self._origin = server, address, origin
        self._process = Path(f"/proc/{server.worker().pid}")
        self._seeds = iter(range(10**6))
        self._idle: int | None = None

    def all(self) -> list[Callable[[], Any]]:
        memory = [self.thin_pictures, self.all_together, self.empty_objects, self.large_calls]
        return [*memory, self.stalled_urls, self.stalled_uploads, self.stalled_calls, self.slow]

    def _resident(self, name: str) -> int:
        return int((self._process / "status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    @contextmanager
    def _peak(self, name: str, rows: list[Row]) -> Iterator[None]:
        """The kernel's own high-water mark, over the level before the first trial."""
        self._idle = self._idle or self._resident("VmRSS")
        (self._process / "clear_refs").write_text("5")
        yield
        growth = self._resident("VmHWM") - self._idle
        rows.append(row(f"{name}: peak growth / budget", growth / BUDGET, at_most=1.25))

    async def until(self, condition: Callable[[float], object]) -> None:
        """`condition` is given the bytes that the server holds."""
        server = self._server
        await asyncio.to_thread(
            server.wait_until, lambda: condition(server.metrics()["media_bytes_held"])
        )

    async def _status(self, *parts: Any) -> int:
        return (await chat(self._server.url, user(*parts), 1)).status

    async def small_request(self) -> float:
        """Seconds for one picture by URL and one in the body, or infinity if it is refused."""
        seed, start = next(self._seeds), time.monotonic()
        urls = [f"{self._origin}/{seed}/0", data_uri(picture(seed, 320, 240))]
        served = await self._status(*map(image_part, urls)) == 200
        return time.monotonic() - start if served else math.inf

    async def _beside(self, what: str) -> list[Row]:
        return [row(f"small request beside {what}, s", await self.small_request(), at_most=1)]

    async def thin_pictures(self) -> list[Row]:
        rows: list[Row] = []
        parts = [image_part(_uri(_png(*size))) for size in ((1, 170_000_000), (170_000_000, 1))]
        with self._peak("1 x 170,000,000", rows):
            start = time.monotonic()
            refused = all([await self._status(part) == 400 for part in parts])
        seconds = (time.monotonic() - start) / 2 if refused else math.inf
        return [*rows, row("1 x 170,000,000: refused in, s", seconds, at_most=1)]

    async def all_together(self) -> list[Row]:
        """Each client tries again after a 429, until it has its answer."""
        rows: list[Row] = []
        statuses: Counter[int] = Counter()
        large = picture(0, 4000, 4000).convert("RGBA")
        large.putalpha(200)
        files = [_saved(large, "PNG", compress_level=1), _saved(large, "WEBP", method=0)]
        upload = _uri(_saved(picture(1, 2000, 1500), "JPEG") + bytes(30 * MIB))

        async def ask(messages: bytes) -> None:
            # With a salt of its own, so that none is served from a cache.
            start = b'{"max_tokens":1,"cache_salt":"%d","messages":' % next(self._seeds)
            while True:
                async with self._post(start, messages, b"}") as reader:
                    status = int((await reader.readexactly(12))[9:])
                statuses[status] += 1
                if status != 429:
                    return
                await asyncio.sleep(1)

        urls = [upload, f"{self._origin}/1/{60 * MIB}", *map(_uri, files)]
        chats = [msgspec.json.encode(user(image_part(url))) for url in urls] * 8
        with self._peak("uploads, downloads and images", rows):
            await asyncio.gather(*map(ask, chats))
        return [*rows, row("of those 32, answered", statuses[200], at_least=len(chats))]

    async def empty_objects(self) -> list[Row]:
        rows: list[Row] = []
        objects: list[object] = [{}] * 490_000
        part = image_part(f"{self._origin}/hang") | {"cache_control": {"a": objects}}
        body = msgspec.json.encode({"messages": user(part)})
        with self._peak("100 bodies of {}", rows):
            async with AsyncExitStack() as stack:
                readers = [await stack.enter_async_context(self._post(body)) for _ in range(100)]
                replies = [asyncio.create_task(reader.read(12)) for reader in readers]
                await self.until(
                    lambda _: sum(reply.done() for reply in replies) + self._waiting() == 100
                )
                rows.append(row("100 bodies of {}: waiting", self._waiting(), at_least=1))
                rows += await self._beside("100 bodies of {}")
                for reply in replies:
                    reply.cancel()
        return rows

    def _waiting(self) -> float:
        return self._server.metrics()["requests_waiting"]

    async def stalled_urls(self) -> list[Row]:
        parts = [image_part(f"{self._origin}/hang?{number}") for number in range(64)]
        async with self._post(msgspec.json.encode({"messages": user(*parts)})):
            await self.until(lambda _: self._waiting())
            await asyncio.sleep(1)
            return await self._beside("64 stalled URLs")

    async def stalled_uploads(self) -> list[Row]:
        """Each is as large as the server still takes."""
        async with AsyncExitStack() as stack:
            for size in (127, 127, 127, 127, 64, 32, 16, 8, 4, 2):
                await stack.enter_async_context(self._post(b" " * (size * MIB), length=128 * MIB))
            await asyncio.sleep(1)
            return await self._beside("10 unfinished uploads")

    async def stalled_calls(self) -> list[Row]:
        small = pb.GenerateRequest(text="Hi", sampling_params={"max_tokens": 1})
        async with self._channel() as stalling, self._channel() as other:
            calls = [stalling.stream_stream(path)() for path in [GENERATE] * 16 + [CHECK] * 20]
            await asyncio.sleep(0.2)

            async def seconds(path: str, request: bytes) -> float:
                start = time.monotonic()
                with suppress(grpc.RpcError):
                    await other.unary_unary(path)(request)
                    return time.monotonic() - start
                return math.inf

            asks = [(GENERATE, small.SerializeToString()), (CHECK, LIVENESS), (ABORT, b"")]
            served, live, abort = await asyncio.gather(*(seconds(*ask) for ask in asks))
            for call in calls:
                call.cancel()
        return [
            row("small call beside 16 stalled calls, s", served, at_most=2),
            row("liveness and Abort beside 20 stalled checks, s", max(live, abort), at_most=1),
        ]

    async def large_calls(self) -> list[Row]:
        rows: list[Row] = []
        count = 39 * MIB // (3 * 48 * 48 * 4)  # so many tiles are checked, and then found too many
        pixels = {"shape": [1, count, 3, 48, 48], "dtype": "float32"}
        inputs = {"pixel_values": pixels | {"inline": bytes(count * 3 * 48 * 48 * 4)}}
        request = pb.GenerateRequest(
            tokenized={"input_ids": [1]}, mm_inputs=inputs | {"batched_keys": ["pixel_values"]}
        ).SerializeToString()
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=_probe, args=(self._address, theirs), daemon=True).start()
        ours.recv()
        with self._peak("24 calls of 39 MiB", rows):
            async with self._channel() as channel:
                calls = [channel.unary_unary(GENERATE)(request) for _ in range(24)]
                await asyncio.gather(*(call.code() for call in calls))
        ours.send("stop")
        return [*rows, row("liveness and Abort beside those, worst, s", ours.recv(), at_most=1)]

    async def slow(self) -> list[Row]:
        """The reader's time includes filling the buffers on its way."""
        server, start = self._server, time.monotonic()
        dropped = server.log().count("disconnected")
        long = {"max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
        body = msgspec.json.encode({"messages": user("Hi"), "n": 8, "stream": True, **long})
        with socket.socket() as reader, socket.socket() as dripper:
            for each, length in ((reader, len(body)), (dripper, MIB)):
                each.connect(("127.0.0.1", server.port))
                each.sendall(_head(length))
            reader.sendall(body)
            dripper.settimeout(0.5)
            reply = b""
            while not reply and time.monotonic() < start + 3 * PATIENCE:
                dripper.sendall(b" ")
                with suppress(TimeoutError):
                    reply = dripper.recv(12)
            dripped = time.monotonic() - start if reply.endswith(b"408") else math.inf
            await self.until(lambda _: server.log().count("disconnected") > dropped)
            unread = time.monotonic() - start
        return [
            row("dripping upload ended / client_timeout", dripped / PATIENCE, at_most=1.25),
            row("unread reply ended / client_timeout", unread / PATIENCE, at_most=2),
        ]

    def _channel(self) -> Any:
        return grpc.aio.insecure_channel(self._address, _OWN_CONNECTION)

    @asynccontextmanager
    async def _post(self, *body: bytes, length: int = 0) -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        try:
            writer.write(_head(length or sum(map(len, body))))
            for piece in body:
                for at in range(0, len(piece), MIB):
                    writer.write(piece[at : at + MIB])
                    await writer.drain()
            yield reader
        finally:
            writer.close()


def _head(length: int) -> bytes:
    return b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % length


def _probe(address: str, pipe: Connection) -> None:
    """In a process of its own, so that it measures the server and not the load generator."""
    worst = 0.0
    channel: Any = grpc.insecure_channel(address, _OWN_CONNECTION)
    with channel:
        channel.unary_unary(CHECK)(LIVENESS)
        pipe.send("ready")
        while not pipe.poll(0.02):
            for path, request in ((CHECK, LIVENESS), (ABORT, b"")):
                start = time.monotonic()
                try:
                    channel.unary_unary(path)(request)
                    worst = max(worst, time.monotonic() - start)
                except grpc.RpcError:
                    worst = math.inf
    pipe.send(worst)


async def _origin(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """`/SEED/PADDING` is a picture, and `/hang` never answers."""
    with suppress(OSError, EOFError):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        if not path.startswith(b"/hang"):
            seed, padding = map(int, path.split(b"/")[1:])
            file = _saved(picture(seed, 320, 200), "JPEG")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % (len(file) + padding))
            writer.write(file)
            for _ in range(padding // MIB):
                writer.write(bytes(MIB))
                await writer.drain()
        await reader.read()
    writer.close()


def _saved(image: Any, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _uri(file: bytes) -> str:
    return f"data:image/*;base64,{pybase64.b64encode_as_string(file)}"


def _png(width: int, height: int) -> bytes:
    """Black. Pillow would need gigabytes to write the tall one."""

    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">4sIIBBBBB", b"IHDR", width, height, 8, 0, 0, 0, 0)
    rows = zlib.compress(bytes((width + 1) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"]))
