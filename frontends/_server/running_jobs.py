"""Tracks running jobs, on the event loop, for the protocols that can abort a request by its id."""

import uuid
from contextlib import AsyncExitStack
from typing import NamedTuple

from engine import Engine
from frontends._server.auth import current_tenant
from frontends._server.choices import Choices, Job


class _Owner(NamedTuple):
    tenant: str
    client_id: str


class RunningJobs:
    """Tracks one protocol's running jobs, of one prompt each, by the ids that clients gave them.

    Clients choose ids freely and reuse them, so the engine gets a unique id for each job. A client
    sees only the jobs that were started with its API key.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owner_by_engine_id: dict[str, _Owner] = {}

    def __contains__(self, client_id: str) -> bool:
        return _Owner(current_tenant.get(), client_id) in self._owner_by_engine_id.values()

    async def start(self, client_id: str, job: Job, stack: AsyncExitStack) -> Choices:
        """Start a job that runs until `stack` closes.

        The job is registered before this method first waits, so an abort finds it while it loads.
        """
        engine_id = uuid.uuid4().hex
        self._owner_by_engine_id[engine_id] = _Owner(current_tenant.get(), client_id)
        stack.callback(self._owner_by_engine_id.pop, engine_id)
        return await job.start(self._engine, stack, engine_id)

    def abort(self, client_ids: set[str] | None) -> bool:
        """Abort the current tenant's jobs with these ids, or all of its jobs if they are None.

        Return whether any of them was still running.
        """
        tenant = current_tenant.get()
        engine_ids = [
            engine_id
            for engine_id, owner in self._owner_by_engine_id.items()
            if owner.tenant == tenant and (client_ids is None or owner.client_id in client_ids)
        ]
        aborted_any = False
        for engine_id in engine_ids:
            if self._engine.abort(engine_id):
                aborted_any = True
        return aborted_any
