"""Short ways to ask an engine things, and to hold it at a chosen point."""

import threading
from contextlib import AsyncExitStack

import anyio
import pytest

from bench.harness.inputs import draw_image
from bench.harness.server import IDLE_GAUGES
from engine import Layout, MediaInputs, Placeholder, Preprocessed, SamplingParams
from engine._scheduler.scheduler import Scheduler


def greedy(count=8, **changes):
    options = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return SamplingParams(**options | changes)


def image(seed, size=(128, 96), detail=None):
    return {"type": "image", "image": draw_image(seed, *size), "detail": detail}


def logprobs(output):
    return [token.logprob for token in output.logprobs]


def assert_matches(output, expected, tolerance=1e-3):
    prompt, tokens, values = expected
    assert (output.usage.prompt_tokens, output.token_ids) == (len(prompt), tokens)
    assert logprobs(output) == pytest.approx(values, abs=tolerance)


async def together(engine, chats, params, own_options=None, **options):
    """All at once. `params` is one for all, or a list."""
    results = [None] * len(chats)

    async def ask(index):
        each = params[index] if isinstance(params, list) else params
        given = own_options[index] if own_options else options
        results[index] = await engine.generate(chats[index], each, **given)

    async with anyio.create_task_group() as tasks:
        for index in range(len(chats)):
            tasks.start_soon(ask, index)
    return results


async def lined_up(engine, chats, params, own_options=None):
    """As `together`, but all are queued, in order, before the first step.

    For a test that needs them to overlap: a tiny model may end one before the next is prepared.
    """
    params = params if isinstance(params, list) else [params] * len(chats)
    own_options = own_options or [{}] * len(chats)
    async with AsyncExitStack() as stack:
        gate = Gate(stack.enter_context(pytest.MonkeyPatch.context()), Scheduler, "add")
        stack.callback(gate.open)
        streams = [
            await stack.enter_async_context(engine.stream(chat, each, **options))
            for chat, each, options in zip(chats, params, own_options, strict=True)
        ]
        gate.open()
        return [await stream.read_all() for stream in streams]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)


async def until_idle(engine):
    gauges = (*IDLE_GAUGES, "media_bytes_held")
    await until(lambda: not any(getattr(engine.stats(), gauge) for gauge in gauges))


class Gate:
    """Holds whichever thread calls `owner.name`, from its call number `after` on, until opened."""

    def __init__(self, monkeypatch, owner, name, after=0):
        self.calls = 0
        self.held = False
        self._open = threading.Event()
        original = getattr(owner, name)

        def gated(*args, **kwargs):
            self.calls += 1
            if self.calls > after:
                self.held = True
                assert self._open.wait(60)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, gated)

    async def reached(self):
        await until(lambda: self.held)

    def open(self):
        self._open.set()


def batched(ids, **tensors):
    """A processor's output for images, each with an entry in every tensor."""
    layouts = dict.fromkeys(tensors, Layout("batched"))
    return Preprocessed(ids, {"image": MediaInputs([Placeholder(0, len(ids))], tensors, layouts)})
