"""Gives each API key a storage of its own, for as long as the server runs."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread
import msgspec

import media
from engine import Settings, StartupError
from frontends._server.auth import current_tenant, keys_by_tenant
from frontends._server.exchange import current_state
from frontends._storage.files import FileStore, SharedFiles
from frontends._storage.responses import ResponseStore

_TEMPORARY_PREFIX = "foveal-files-"
_SWEEP_SECONDS = 30


class Storage(NamedTuple):
    """What is stored for one tenant."""

    responses: ResponseStore
    files: FileStore | SharedFiles


def current_storage() -> Storage | None:
    """Return the caller's storage, or None outside of an HTTP request, as in a batch job."""
    state = current_state.get()
    if state is None:
        return None
    storages: Mapping[str, Storage] = state["storages"]
    return storages[current_tenant.get()]


@contextmanager
def open_storages(settings: Settings) -> Iterator[dict[str, Storage]]:
    """Yield each tenant's storage. Raise `StartupError` if the folder of files cannot be used."""
    with files_folder(settings.file_store_dir) as folder:
        yield storages_in(folder, settings)


def storages_in(folder: Path, settings: Settings) -> dict[str, Storage]:
    """Return each tenant's storage, with its files below a folder that this process has locked."""
    storages = {}
    for tenant, tenant_folder in tenant_folders(folder, settings).items():
        try:
            files = FileStore(tenant_folder, settings.file_store_bytes)
        except (OSError, msgspec.DecodeError) as error:
            raise StartupError(f"file_store_dir: cannot read {tenant_folder}: {error}") from None
        responses = ResponseStore(settings.response_store_bytes, settings.response_store_seconds)
        storages[tenant] = Storage(responses, files)
    return storages


def tenant_folders(folder: Path, settings: Settings) -> dict[str, Path]:
    """Return the folder of each tenant's files."""
    # Files belong to a key, wherever it stands among the keys at the next start.
    return {
        tenant: folder / media.content_hash(("files", key))[:32]
        for tenant, key in keys_by_tenant(settings).items()
    }


async def sweep(storages: Mapping[str, Storage]) -> None:
    """Free what has expired from time to time, also on a server that nobody calls."""
    while True:
        await anyio.sleep(_SWEEP_SECONDS)
        for storage in storages.values():
            await anyio.to_thread.run_sync(storage.responses.remove_expired)
            with suppress(OSError):
                await anyio.to_thread.run_sync(storage.files.remove_expired)


@contextmanager
def files_folder(kept_folder: str | None) -> Iterator[Path]:
    """Yield the folder that the settings name, or else a temporary one, and keep it locked."""
    with ExitStack() as stack:
        try:
            if kept_folder is None:
                _remove_abandoned_folders()
                temporary = tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX)
                folder = Path(stack.enter_context(temporary))
            else:
                folder = Path(kept_folder).expanduser().absolute()
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))
        except BlockingIOError:
            raise StartupError("file_store_dir: another server is using that folder") from None
        except OSError as error:
            raise StartupError(f"file_store_dir: there is no folder for uploads: {error}") from None
        yield folder


def _remove_abandoned_folders() -> None:
    """Remove the temporary folders of servers that were killed, and so hold no lock."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            # An empty one may be that of a server which is about to lock it.
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
