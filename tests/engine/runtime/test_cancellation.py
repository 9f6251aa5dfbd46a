"""Every way to cancel, in every phase, stops the work and releases what it held."""

import asyncio

import anyio
import pytest

from bench.harness.inputs import image_part, user
from engine import DeadlineError, Engine
from engine._models.families.smolvlm import SmolVlmImageProcessor
from engine._models.towers.slices import SlicedLinear
from engine._runner.cpu import CpuRunner
from engine._runtime.requests import Requests
from engine._scheduler.pace import Pace
from tests.engine.asking import Gate, assert_matches, greedy, image, until, until_idle
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio

GATES = {
    "decode": (SmolVlmImageProcessor, "process", 0),
    "encode": (SlicedLinear, "forward", 3),
    "queue": (CpuRunner, "execute", 0),
    "prefill": (CpuRunner, "execute", 2),
    "generate": (CpuRunner, "execute", 40),
}


@pytest.mark.parametrize("phase", ["fetch", *GATES])
@pytest.mark.parametrize("way", ["scope", "task", "abort", "deadline"])
async def test_cancelling(tiny_vlm, origin, monkeypatch, anyio_backend, phase, way):
    if way == "task" and anyio_backend == "trio":
        way = "scope"  # trio has no other kind
    gate = Gate(monkeypatch, *GATES.get(phase, GATES["decode"]))
    chat = user(image_part(origin.hang()) if phase == "fetch" else image(1), "What?")
    scope, outcome, due, expire = anyio.CancelScope(), [], anyio.Event(), Requests._expire

    async def expire_when_due(self, request, timeout):
        await due.wait()
        await expire(self, request, timeout)

    async def ask():
        with scope:
            try:
                timeout = 1e-6 if way == "deadline" else None
                output = await engine.generate(chat, greedy(999), request_id="it", timeout=timeout)
                outcome.append(output.finish_reason)
            except DeadlineError:
                outcome.append("deadline")

    monkeypatch.setattr(Requests, "_expire", expire_when_due)
    settings = {"max_num_batched_tokens": 16, "allowed_media_domains": ["127.0.0.1"]}
    async with Engine(tiny_vlm, max_num_seqs=1, **settings) as engine:
        async with anyio.create_task_group() as others:
            if phase == "queue":
                others.start_soon(engine.generate, "Hi", greedy(1))
                await gate.reached()
            async with anyio.create_task_group() as tasks:
                task = asyncio.ensure_future(ask()) if way == "task" else tasks.start_soon(ask)
                await (origin.wait_until(requests=1) if phase == "fetch" else gate.reached())
                if phase == "queue":
                    await until(
                        lambda: any(choice.sequence for choice in engine._requests.find("it"))
                    )
                if way == "task":
                    task.cancel()
                    await asyncio.wait([task])
                else:
                    {"scope": scope.cancel, "abort": lambda: engine.abort("it")}.get(way, due.set)()
            # The caller is back, though the thread that did its work is still held.
            assert outcome == ([way] if way in ("abort", "deadline") else [])
            assert not engine.abort("it")
            calls = gate.calls
            gate.open()
        await until_idle(engine)
        if phase == "fetch":
            await origin.wait_until(hangups=1)
        assert gate.calls == calls + (phase == "queue")  # the other request's second step
        assert engine.stats().encoder_tiles_total == (13 if phase in ("prefill", "generate") else 0)
        chat = user(image(1), "What?")
        assert_matches(await engine.generate(chat, greedy()), oracle(tiny_vlm).greedy(chat, 8))


async def test_a_tile_that_another_request_wants_is_finished(tiny_vlm, monkeypatch):
    gate, chat = Gate(monkeypatch, SlicedLinear, "forward", 3), user(image(1, detail="low"))
    async with Engine(tiny_vlm) as engine, engine.stream(chat, greedy()) as first:
        await gate.reached()
        async with engine.stream(chat, greedy()) as second:
            engine.abort(first.request_id)
            gate.open()
            assert (await second.read_all()).finish_reason == "length"
        assert (await first.read_all()).finish_reason == "abort"
    assert gate.calls == 1 + 2 * 4 + 1  # one pass through the tower and the connector


async def test_streams_flow_between_the_layers_of_a_tower(tiny_vlm, monkeypatch):
    events, step, forward = [], CpuRunner.execute, SlicedLinear.forward
    monkeypatch.setattr(CpuRunner, "execute", lambda *a: events.append("s") or step(*a))
    monkeypatch.setattr(
        SlicedLinear, "forward", lambda *a, **k: events.append("l") or forward(*a, **k)
    )
    monkeypatch.setattr(Pace, "step_is_due", lambda *_: events[-1] == "l")
    chat = user(image(1), "What?")
    async with Engine(tiny_vlm) as engine, engine.stream("Hi", greedy(4000)) as stream:
        await anext(stream)
        output = await engine.generate(chat, greedy())
    assert "ls" * 10 * 13 in "".join(events)
    assert_matches(output, oracle(tiny_vlm).greedy(chat, 8))
