"""What `Engine.kv_events` tells whom, and how a subscription ends."""

from contextlib import ExitStack

import pytest

from engine import BlockRemoved, Engine, OverloadedError, RawPrompt, UnavailableError
from engine._runtime import kv_subscription
from tests.engine.asking import greedy

pytestmark = pytest.mark.anyio


async def fill(engine, token, num_blocks=1, **options):
    """Cache so many blocks of one token."""
    prompt = RawPrompt([token] * (16 * num_blocks + 1))
    await engine.generate(prompt, greedy(1), **{"publish_kv_events": True, **options})


async def stored_tokens(batches):
    return [event.token_ids[0] for event in await anext(batches)]


async def test_who_hears_of_what_until_the_engine_drains(tiny_vlm):
    async with Engine(tiny_vlm) as engine:
        await fill(engine, 1)
        with ExitStack() as stack:
            anonymous = stack.enter_context(engine.kv_events())
            with engine.tenant("a"):
                tenants = stack.enter_context(engine.kv_events())
                await fill(engine, 2, cache_salt="secret")
                await fill(engine, 3)
            with engine.tenant("b"):
                await fill(engine, 4)
            await fill(engine, 5, cache_salt="")
            await fill(engine, 6, publish_kv_events=None)
            await fill(engine, 7)
            assert await stored_tokens(anonymous) == [7]
            assert await stored_tokens(tenants) == [3]

            await fill(engine, 1)  # It fills no block, as its prefix was cached before.
            assert await stored_tokens(anonymous) == [1]

            await engine.drain()
            with pytest.raises(UnavailableError, match="shutting down"):
                await anext(anonymous)


async def test_evictions_and_the_limits_on_readers(tiny_vlm, monkeypatch):
    async with Engine(tiny_vlm, kv_cache_memory_bytes=8 * 6144, max_model_len=120) as engine:
        with engine.kv_events() as batches:
            await fill(engine, 1, num_blocks=7)
            stored = await anext(batches)
            await fill(engine, 2, num_blocks=7, publish_kv_events=False)
            assert await anext(batches) == [BlockRemoved(e.block_hash) for e in reversed(stored)]

            monkeypatch.setattr(kv_subscription, "_MAX_PENDING_EVENTS", 3)
            await fill(engine, 3, num_blocks=4)
            with pytest.raises(OverloadedError, match="lost"):
                await anext(batches)

        with ExitStack() as stack:
            for _ in range(16):
                stack.enter_context(engine.kv_events())
            with pytest.raises(OverloadedError, match="16 subscribers"):
                stack.enter_context(engine.kv_events())
