"""A web server from which the server under stress downloads images, and the files that it gets.

It runs on the benchmark's event loop, and listens on loopback.
"""

import asyncio
import io
import struct
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import pybase64
from PIL import Image

from bench.harness.inputs import draw_image

MIB = 1 << 20


@asynccontextmanager
async def serve_images() -> AsyncIterator[str]:
    """Run the web server, and yield its URL.

    `/SEED/PADDING` is a JPEG followed by that many zero bytes, and `/hang` never answers.
    """
    async with await asyncio.start_server(_handle_request, "127.0.0.1", backlog=1024) as server:
        _, port = server.sockets[0].getsockname()
        yield f"http://127.0.0.1:{port}"


async def _handle_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, EOFError):
        head = await reader.readuntil(b"\r\n\r\n")
        path = head.split()[1]
        if not path.startswith(b"/hang"):
            _, seed, padding = path.split(b"/")
            await _send_image(writer, int(seed), int(padding))
        await reader.read()  # This waits until the client hangs up.
    writer.close()


async def _send_image(writer: asyncio.StreamWriter, seed: int, padding_bytes: int) -> None:
    file = encode_image(draw_image(seed, 320, 200), "JPEG")
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % (len(file) + padding_bytes))
    writer.write(file)
    for _ in range(padding_bytes // MIB):
        writer.write(bytes(MIB))
        await writer.drain()


def encode_image(image: Image.Image, file_format: str, **options: int) -> bytes:
    """Return the image as a file in this format."""
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def file_data_uri(file: bytes) -> str:
    """Return the data URI of an image file in any format."""
    return f"data:image/*;base64,{pybase64.b64encode_as_string(file)}"


def black_png(width: int, height: int) -> bytes:
    """Write a black PNG by hand, because Pillow would need gigabytes for a very tall one."""
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)  # It is 8-bit grey.
    # Each row starts with a byte that names its filter.
    pixels = zlib.compress(bytes((1 + width) * height), 1)
    chunks = _png_chunk(b"IHDR", header) + _png_chunk(b"IDAT", pixels) + _png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def _png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)
