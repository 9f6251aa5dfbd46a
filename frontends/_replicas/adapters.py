"""Loads and unloads a LoRA adapter on all replicas or on none. It runs on the parent's loop.

A change goes to one replica after another, so the first refuses a bad adapter before any other
sees it. If a later one fails, the earlier ones are changed back. Once all have taken the change,
it is written into each replica's config, from which its next process starts.

The replicas load a private copy of an adapter's folder. A trainer may overwrite or delete the
folder itself, and a restarted replica must still get the weights that the others have.
"""

import logging
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from engine import InvalidRequestError, UnavailableError
from frontends._openai.adapters import LOAD_PATH, UNLOAD_PATH, LoadFields, UnloadFields, read_change
from frontends._replicas.call import NotListeningError, ReplicaLostError
from frontends._replicas.replica import Replica
from frontends._replicas.supervisor import Supervisor

# These leave out a trainer's optimiser state, and any base weights beside the adapter.
_ADAPTER_FILES = ("adapter_model.*", "*.json", "*.jinja", "additional_chat_templates/*.jinja")

log = logging.getLogger("foveal")


class _Reply(NamedTuple):
    status: int
    body: bytes

    def as_response(self) -> Response:
        media_type = "text/plain" if self.status == 200 else "application/json"
        return Response(self.body, self.status, media_type=media_type)


class FleetAdapters:
    """Keeps the same adapters on all replicas. `close` deletes the copies of their folders."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._lock = anyio.Lock()
        self._copies: dict[str, ExitStack] = {}  # Closing one deletes that adapter's copy.

    def close(self) -> None:
        for copy in self._copies.values():
            copy.close()

    @property
    def _sources(self) -> dict[str, str]:
        """Return where each adapter that is loaded now comes from."""
        return self._supervisor.replicas[0].config.settings.lora_modules

    async def load(self, fields: LoadFields) -> Response:
        """Load an adapter everywhere, and return the reply for the caller."""
        name = fields.lora_name
        with ExitStack() as copy:
            source = fields.lora_path
            folder = _local_folder(source)
            if folder is not None:
                source = copy.enter_context(tempfile.TemporaryDirectory(prefix="foveal-lora-"))
                await anyio.to_thread.run_sync(_copy_files, folder, Path(source))
            async with self._lock:
                reply = await self._change(replace(fields, lora_path=source))
                if reply.status == 200:
                    self._commit(self._sources | {name: source}, changed_name=name)
                    self._copies[name] = copy.pop_all()
        if reply.status != 200 and source != fields.lora_path:
            # An error names the folder as the caller knows it.
            body = reply.body.replace(_as_json_text(source), _as_json_text(fields.lora_path))
            reply = _Reply(reply.status, body)
        return reply.as_response()

    async def unload(self, fields: UnloadFields) -> Response:
        """Unload an adapter everywhere, and return the reply for the caller."""
        name = fields.lora_name
        async with self._lock:
            reply = await self._change(fields)
            if reply.status == 200:
                others = {other: path for other, path in self._sources.items() if other != name}
                self._commit(others, changed_name=name)
        return reply.as_response()

    def _commit(self, sources: dict[str, str], changed_name: str) -> None:
        """Have every later process start with these adapters, and delete the outdated copy."""
        for replica in self._supervisor.replicas:
            settings = replace(replica.config.settings, lora_modules=sources)
            replica.config = replace(replica.config, settings=settings)
        if changed_name in self._copies:
            self._copies.pop(changed_name).close()

    async def _change(self, fields: LoadFields | UnloadFields) -> _Reply:
        """Make a change on every serving process, or on none, and return the deciding reply.

        After a success, no replica is loading, until the caller's next `await`.
        """
        if self._supervisor.state != "ready":
            raise self._supervisor.refusal()
        await self._wait_for_loading_replicas()
        # Each has the `num_starts` of the process that has taken the change, or may have.
        changed: dict[Replica, int] = {}
        with anyio.CancelScope(shield=True):  # A caller that leaves must not stop it halfway.
            try:
                reply = await self._send_to_all(fields, changed)
            except UnavailableError:
                await self._change_back(fields.lora_name, changed)
                raise
            if reply.status != 200:
                await self._change_back(fields.lora_name, changed)
        return reply

    async def _wait_for_loading_replicas(self) -> None:
        """Wait for the processes that have their configs already, but take no request yet."""
        supervisor = self._supervisor

        def none_is_loading() -> bool:
            return all(replica.state != "loading" for replica in supervisor.replicas)

        await supervisor.wait_until(lambda: none_is_loading() or supervisor.is_closing)
        if supervisor.is_closing:
            raise supervisor.refusal()

    async def _send_to_all(
        self, fields: LoadFields | UnloadFields, changed: dict[Replica, int]
    ) -> _Reply:
        """Send the change until a process refuses it or all have it, even those that restart."""
        reply = None
        while True:
            await self._wait_for_loading_replicas()
            serving = [replica for replica in self._supervisor.replicas if replica.is_serving]
            remaining = [each for each in serving if changed.get(each) != each.num_starts]
            if not remaining:
                break
            replica = remaining[0]
            changed[replica] = replica.num_starts
            reply = await _send(replica, fields)
            if reply is None:
                raise UnavailableError(f"replica {replica.index} has stopped; nothing has changed")
            if reply.status != 200:
                del changed[replica]
                break
        if reply is None:
            raise self._supervisor.refusal()
        return reply

    async def _change_back(self, name: str, changed: dict[Replica, int]) -> None:
        """Undo a change. A process that cannot is replaced by one that starts without it."""
        undo: LoadFields | UnloadFields = UnloadFields(name)
        undone_statuses = [200, 404]
        if name in self._sources:
            undo = LoadFields(name, self._sources[name], load_inplace=True)
            undone_statuses = [200]
        for replica, num_starts in changed.items():
            if not (replica.is_serving and replica.num_starts == num_starts):
                continue
            reply = await _send(replica, undo)
            is_undone = reply is not None and reply.status in undone_statuses
            if not is_undone and replica.is_serving and replica.num_starts == num_starts:
                log.error("Replica %d could not undo a change of adapters", replica.index)
                replica.set_state("stopping")
                replica.send_signal(signal.SIGTERM)


async def _send(replica: Replica, fields: LoadFields | UnloadFields) -> _Reply | None:
    """Return a replica's reply to a change, or None if the connection has failed."""
    path = LOAD_PATH if isinstance(fields, LoadFields) else UNLOAD_PATH
    try:
        with replica.counting_request():  # A restart in turn then waits for it.
            status, body = await replica.post(path, fields)
    except (NotListeningError, ReplicaLostError):
        return None
    return _Reply(status, body)


def _local_folder(source: str) -> Path | None:
    """Return the adapter's folder, or None for a hub name or a path that the replicas refuse."""
    if not source or "\0" in source:
        return None
    folder = Path(os.path.expanduser(source))
    return folder if os.path.isfile(folder / "adapter_config.json") else None


def _copy_files(folder: Path, target: Path) -> None:
    """Copy those of a folder's files that make up an adapter. This runs in a worker thread."""
    try:
        for pattern in _ADAPTER_FILES:
            for path in filter(Path.is_file, folder.glob(pattern)):
                copied_path = target / path.relative_to(folder)
                copied_path.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copied_path)
    except OSError as error:
        message = f"it could not be copied for the replicas ({error})"
        raise InvalidRequestError(message, "lora_path") from None


def _as_json_text(text: str) -> bytes:
    """Return the text as it stands inside a JSON string."""
    return msgspec.json.encode(text)[1:-1]


async def load_adapter(request: Request) -> Response:
    """Serve `/v1/load_lora_adapter` for the whole fleet."""
    adapters: FleetAdapters = request.state.adapters
    return await adapters.load(await read_change(request, LoadFields))


async def unload_adapter(request: Request) -> Response:
    """Serve `/v1/unload_lora_adapter` for the whole fleet."""
    adapters: FleetAdapters = request.state.adapters
    return await adapters.unload(await read_change(request, UnloadFields))
