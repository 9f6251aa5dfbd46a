"""Gives a replica its storage: the parent's files, and responses that outlast a restart.

A replica's event loop runs this before it serves and after it has stopped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from engine import Settings
from frontends._replicas.config import ReplicaConfig, id_tag
from frontends._storage.files import SharedFiles
from frontends._storage.responses import ResponseStore, Snapshot
from frontends._storage.tenants import Storage, tenant_folders


@contextmanager
def open_replica_storages(
    config: ReplicaConfig, settings: Settings
) -> Iterator[dict[str, Storage]]:
    """Yield each tenant's storage, with the responses that this replica's predecessor has left."""
    storages = {}
    for tenant, folder in tenant_folders(Path(config.files_folder), settings).items():
        responses = ResponseStore(
            settings.response_store_bytes, settings.response_store_seconds, id_tag(config.index)
        )
        storages[tenant] = Storage(responses, SharedFiles(folder))

    with open(config.handover_descriptor, "r+b") as handover:
        _take_over(handover, storages)

        yield storages

        handover.seek(0)
        handover.truncate()
        for tenant, storage in storages.items():
            handover.write(msgspec.json.encode((tenant, storage.responses.snapshot())))
            handover.write(b"\n")


def _take_over(handover: BinaryIO, storages: dict[str, Storage]) -> None:
    handover.seek(0)
    for line in handover:
        if line.endswith(b"\n"):  # The predecessor may have been killed as it wrote.
            tenant, snapshot = msgspec.json.decode(line, type=tuple[str, Snapshot])
            storages[tenant].responses.restore(snapshot)
