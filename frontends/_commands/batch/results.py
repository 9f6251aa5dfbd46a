"""The output file, which is also the only record of what has been done."""

import fcntl
from pathlib import Path
from typing import BinaryIO

import msgspec

from engine import StartupError
from frontends._commands.batch.stamps import Stamp, Stamps
from frontends._openai.fields import Json

_START = b'{"id":"batch_req_'


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """`notices` has what a server would say in headers, such as `x-scaled-media`, as lists."""

    status_code: int
    request_id: str
    body: Json
    notices: dict[str, list[str]] = {}


class Result(msgspec.Struct, frozen=True):
    """A request has a `response`, whatever its status. A line that is none has an `error`."""

    id: str
    custom_id: str | None
    response: Reply | None
    error: Json | None

    def failure(self) -> str | None:
        error = self.response.body.get("error") if self.response else self.error
        return error["message"] if error else None


class _Outcome(msgspec.Struct, frozen=True):
    failed: bool
    stamp: Stamp | None


class Results:
    """Takes over `file`, which is open to read and to append."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing to {path}") from None
        self._file = file
        self._path = path
        self._outcomes: dict[str, _Outcome] = {}  # by id, for every result that still stands
        self._answerers: set[tuple[str, Stamp | None]] = set()  # the models, by name and stamp
        self._latest: dict[str, str] = {}  # by custom_id
        file.seek(0)
        end, line = 0, b"\n"
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    self._note(msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=Result))
            except (msgspec.DecodeError, UnicodeError):
                if line.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
                    raise StartupError(
                        f"line {number} of {path} is not a batch result; choose another --output"
                    ) from None
                file.truncate(end)  # the last run was killed while it wrote this
                return
            end += len(line)
        if not line.endswith(b"\n"):
            file.write(b"\n")

    def has_failed(self, id_: str) -> bool:
        return id_ in self._outcomes and self._outcomes[id_].failed

    def is_settled(self, id_: str, stamp: Stamp, retry: bool) -> bool:
        """Return whether the line has a result to keep. Another model's failure is not one."""
        outcome = self._outcomes.get(id_)
        if outcome is None:
            return False
        if outcome.failed:
            return not retry and outcome.stamp in (None, stamp)
        return True

    def check_models(self, stamps: Stamps) -> None:
        """Raise `StartupError` if the file holds answers of another checkpoint or adapter."""
        for name, stamp in self._answerers:
            if stamp is not None and not stamps.agree_with(name, stamp):
                raise StartupError(
                    f"{self._path} has answers of another model, which was served as {name!r}; "
                    "choose another --output, or delete that file to start again"
                )

    def unstamped_models(self) -> list[str]:
        """Return the names in the answers that an earlier release wrote."""
        return sorted(name for name, stamp in self._answerers if stamp is None)

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._note(result)

    def _note(self, result: Result) -> None:
        if result.custom_id is not None:
            self._outcomes.pop(self._latest.get(result.custom_id, ""), None)
            self._latest[result.custom_id] = result.id
        failed = result.failure() is not None
        stamp = None
        if result.response is not None:
            stamp = Stamp.from_request_id(result.response.request_id)
            if not failed:
                self._answerers.add((str(result.response.body.get("model")), stamp))
        self._outcomes[result.id] = _Outcome(failed, stamp)
