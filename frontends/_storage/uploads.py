"""Streams a multipart upload to the disk. It runs on the event loop, and writes in a thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio.to_thread
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from engine import Engine, InvalidRequestError
from frontends._server.body import receive_chunks
from frontends._storage.files import Upload

_WRITE_BYTES = 1 << 20
# The buffer of one write is joined, parsed and then written, so it is in memory thrice.
_BUFFER_BYTES = 4 * _WRITE_BYTES
MAX_FORM_BYTES = 1 << 16  # This is for all that is not the file.


class UploadForm:
    """Parses a form whose field `file` goes to an upload. Its other `fields` are short texts."""

    def __init__(self, content_type: str, upload: Upload) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequestError("the body must be multipart/form-data, as `curl -F` sends")
        self.filename: str | None = None
        self.fields: dict[str, str] = {}
        self._upload = upload
        self._is_complete = False
        self._num_form_bytes = 0
        self._header = bytearray()
        self._disposition = b""
        self._name = ""
        self._value = bytearray()
        with _reporting_bad_forms():
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._add_to_header,
                    "on_header_value": self._add_to_header,
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_field,
                    "on_part_data": self._add_to_field,
                    "on_part_end": self._end_field,
                    "on_end": self._end,
                },
            )

    async def receive(self, request: Request) -> None:
        """Read the whole body. The client is held back while the disk is behind."""
        engine: Engine = request.state.engine
        buffer = bytearray()

        async def add_chunk(chunk: bytes) -> None:
            buffer.extend(chunk)
            if len(buffer) >= _WRITE_BYTES or not chunk:  # The last chunk is empty.
                await anyio.to_thread.run_sync(self._parse, bytes(buffer))
                buffer.clear()

        with engine.hold_memory() as set_reserved_bytes:
            set_reserved_bytes(_BUFFER_BYTES)
            await receive_chunks(request, engine.settings, add_chunk)
        if not self._is_complete:
            raise InvalidRequestError("the form ends too soon")
        if self.filename is None:
            raise InvalidRequestError("this field is required", "file")

    def _parse(self, data: bytes) -> None:
        if self._is_complete:
            self._count_form_bytes(len(data))
            return
        with _reporting_bad_forms():
            self._parser.write(data)

    def _count_form_bytes(self, count: int) -> None:
        self._num_form_bytes += count
        if self._num_form_bytes > MAX_FORM_BYTES:
            raise InvalidRequestError(f"beside its file, a form may have {MAX_FORM_BYTES:,} bytes")

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._count_form_bytes(end - start)
        self._header += data[start:end]

    def _end_header(self) -> None:
        name = b"content-disposition"
        if self._header.lower().startswith(name):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _begin_field(self) -> None:
        self._count_form_bytes(64)
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name != "file":
            return
        if self.filename is not None:
            raise InvalidRequestError("a request may upload only one", "file")
        self.filename = options.get(b"filename", b"").decode(errors="replace")[:255]

    def _add_to_field(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._upload.write(data[start:end])
        else:
            self._count_form_bytes(end - start)
            self._value += data[start:end]

    def _end_field(self) -> None:
        if self._name != "file":
            self.fields[self._name] = self._value.decode(errors="replace")
            self._value.clear()

    def _end(self) -> None:
        self._is_complete = True


@contextmanager
def _reporting_bad_forms() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise InvalidRequestError(f"the form cannot be parsed: {error}") from None
