"""Streams the engine's KV events to a gateway, on the event loop.

No history is kept. Each stream starts by clearing what the gateway knew of this replica, and a
prefix that was cached before then is reported when a request next uses it.
"""

import time
from itertools import count
from typing import Any

from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2

from engine import BlockRemoved, BlockStored, Engine, OverloadedError, UnavailableError
from frontends._server.grpc.calls import Call
from frontends._server.grpc.errors import Refusal

pb: Any = common_pb2

_CLEARED: dict[str, Any] = {"cleared": {}}


async def stream_kv_events(engine: Engine, call: Call) -> None:
    """Serve `SubscribeKvEvents`, until the gateway leaves or the engine stops taking requests."""
    request = await call.read(pb.SubscribeKvEventsRequest)
    # The gateway takes any other number than the one after its own for a gap or a repeat.
    sequence_numbers = count(request.start_sequence_number + 1)

    async def write_batch(events: list[dict[str, Any]]) -> None:
        number = next(sequence_numbers) % 2**64
        batch = pb.KvEventBatch(sequence_number=number, timestamp=time.time(), events=events)
        await call.write(batch)

    with engine.kv_events() as batches:
        await write_batch([_CLEARED])
        try:
            async for batch in batches:
                await write_batch([_event_fields(event) for event in batch])
        except OverloadedError as error:
            # On this status the gateway forgets our blocks, and subscribes again.
            raise Refusal(StatusCode.DATA_LOSS, str(error)) from None
        except UnavailableError:
            # Otherwise the gateway would go on preferring a replica that refuses its requests.
            await write_batch([_CLEARED])
            raise


def _event_fields(event: BlockStored | BlockRemoved) -> dict[str, Any]:
    if isinstance(event, BlockRemoved):
        return {"removed": {"block_hashes": [event.block_hash]}}
    block = {
        "block_hash": event.block_hash,
        "token_ids": event.token_ids,
        "block_size": len(event.token_ids),
    }
    return {"stored": {"blocks": [block], "parent_block_hash": event.parent_block_hash}}
