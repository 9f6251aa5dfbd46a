"""Reads and appends to the output file, which is also the only record of what has been done.

It runs on the event loop. The fields of the structs here, in their order, are the file's format.
"""

import codecs
import fcntl
from pathlib import Path
from typing import BinaryIO

import msgspec

from engine import StartupError
from frontends._commands.batch.stamps import Stamp, Stamps
from frontends._openai.fields import Json

_RESULT_START = b'{"id":"batch_req_'


class BatchResponse(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds what a server would respond to a line's request.

    `notices` has what it would say in headers, such as `x-scaled-media`, as lists.
    """

    status_code: int
    request_id: str
    body: Json
    notices: dict[str, list[str]] = {}


class BatchResult(msgspec.Struct, frozen=True):
    """Is one line of the output file.

    A request has a `response`, whatever its status. A line that is no request has an `error`.
    """

    id: str
    custom_id: str | None
    response: BatchResponse | None
    error: Json | None

    def failure(self) -> str | None:
        """Return the error's message, or None if the request was answered."""
        error = self.response.body.get("error") if self.response else self.error
        return error["message"] if error else None


class _Outcome(msgspec.Struct, frozen=True):
    """Holds what a run needs to remember of a result."""

    failed: bool
    stamp: Stamp | None


class ResultsFile:
    """Knows the results that a file already has, and appends new ones.

    `file` must be open to read and to append. It stays locked until the caller closes it.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing to {path}") from None
        self._file = file
        self._path = path
        # A later result replaces an earlier one with the same `custom_id`.
        self._outcomes_by_id: dict[str, _Outcome] = {}
        self._ids_by_custom_id: dict[str, str] = {}
        # This has the name and the stamp of each model that has given an answer.
        self._answering_models: set[tuple[str, Stamp | None]] = set()
        self._load()

    def has_failed(self, line_id: str) -> bool:
        """Return whether the line has a result, and that is a failure."""
        outcome = self._outcomes_by_id.get(line_id)
        return outcome is not None and outcome.failed

    def is_settled(self, line_id: str, stamp: Stamp, retry_failed: bool) -> bool:
        """Return whether the line has a result to keep. Another model's failure is not one."""
        outcome = self._outcomes_by_id.get(line_id)
        if outcome is None:
            return False
        if outcome.failed:
            return not retry_failed and outcome.stamp in (None, stamp)
        return True

    def check_models(self, stamps: Stamps) -> None:
        """Raise `StartupError` if the file holds answers of another checkpoint or adapter."""
        for name, stamp in self._answering_models:
            if stamp is not None and not stamps.agree_with(name, stamp):
                raise StartupError(
                    f"{self._path} has answers of another model, which was served as {name!r}; "
                    "choose another --output, or delete that file to start again"
                )

    def unstamped_models(self) -> list[str]:
        """Return the models' names in the answers that an earlier release wrote."""
        return sorted(name for name, stamp in self._answering_models if stamp is None)

    def add(self, result: BatchResult) -> None:
        """Append the result, and flush it so that it survives a kill."""
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._remember(result)

    def _load(self) -> None:
        """Read the results of earlier runs, and leave the file ready for a new line."""
        self._file.seek(0)
        num_valid_bytes = 0
        ends_with_newline = True
        for number, line in enumerate(self._file, 1):
            ends_with_newline = line.endswith(b"\n")
            try:
                if line.strip():
                    result_json = line.removeprefix(codecs.BOM_UTF8)
                    self._remember(msgspec.json.decode(result_json, type=BatchResult))
            except (msgspec.DecodeError, UnicodeError):
                starts_like_result = _RESULT_START.startswith(line[: len(_RESULT_START)])
                if ends_with_newline or not starts_like_result:
                    raise StartupError(
                        f"line {number} of {self._path} is not a batch result; "
                        "choose another --output"
                    ) from None
                # The last run was killed while it wrote this line.
                self._file.truncate(num_valid_bytes)
                return
            num_valid_bytes += len(line)
        if not ends_with_newline:
            self._file.write(b"\n")

    def _remember(self, result: BatchResult) -> None:
        if result.custom_id is not None:
            replaced_id = self._ids_by_custom_id.get(result.custom_id)
            if replaced_id is not None:
                self._outcomes_by_id.pop(replaced_id, None)
            self._ids_by_custom_id[result.custom_id] = result.id
        failed = result.failure() is not None
        stamp = None
        if result.response is not None:
            stamp = Stamp.from_request_id(result.response.request_id)
            if not failed:
                model_name = str(result.response.body.get("model"))
                self._answering_models.add((model_name, stamp))
        self._outcomes_by_id[result.id] = _Outcome(failed, stamp)
