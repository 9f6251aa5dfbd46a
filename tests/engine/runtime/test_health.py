"""An error fails one request or the whole engine, and the health flags say which."""

import anyio
import pytest
import torch

from bench.harness.inputs import user
from engine import (
    Engine,
    EngineDeadError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    summarise,
)
from engine._models.families.smolvlm import SmolVlmEncoder, SmolVlmImageProcessor
from engine._models.towers.slices import SlicedLinear
from engine._runner.cpu import CpuRunner
from engine._sampling.sampler import Sampler
from tests.engine.asking import Gate, greedy, image, until, until_idle

pytestmark = pytest.mark.anyio


def raising(error):
    def fail(*args):
        raise error

    return fail


def test_the_flags_are_read_only():
    for name in ("fatal_error", "shutdown_started", "engine_dead"):
        with pytest.raises(AttributeError):
            setattr(Engine(), name, True)


def test_an_error_is_summarised_in_one_short_line():
    assert summarise(ValueError("first\nsecond")) == "ValueError: first"
    assert summarise(ValueError("x" * 500)) == "ValueError: " + "x" * 188


@pytest.mark.parametrize(
    ("owner", "name"), [(SmolVlmImageProcessor, "process"), (SmolVlmEncoder, "encode")]
)
async def test_an_error_of_one_request_fails_only_that_one(tiny_vlm, monkeypatch, owner, name):
    async with Engine(tiny_vlm) as engine, engine.stream("Hi", greedy(300)) as other:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="MemoryError") as e:
            patch.setattr(owner, name, raising(MemoryError()))
            await engine.generate(user(image(1)), greedy())
        assert type(e.value) is EngineError
        assert len((await other.read_all()).token_ids) == 300
        assert len((await engine.generate(user(image(1)), greedy())).token_ids) == 8
        assert engine.check_health()
        await until_idle(engine)


async def test_logits_that_are_not_finite_fail_their_request(tiny_llm, monkeypatch):
    sample = Sampler.choose
    async with Engine(tiny_llm) as engine:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="not finite"):
            patch.setattr(Sampler, "choose", lambda self, logits: sample(self, logits * torch.nan))
            await engine.generate("Hi")
        assert len((await engine.generate("Hi", greedy())).token_ids) == 8
        await until_idle(engine)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (CpuRunner, "execute", RuntimeError("broken\nin detail")),
        (CpuRunner, "execute", SystemExit("gone")),
        (SmolVlmEncoder, "encode", torch.AcceleratorError("illegal memory access")),
    ],
)
async def test_a_fatal_error_fails_every_pending_and_later_request(
    tiny_vlm, origin, monkeypatch, owner, name, error
):
    async def expect_death(chat):
        with pytest.raises(EngineDeadError) as caught:
            await engine.generate(chat, greedy())
        assert (str(caught.value), caught.value.__cause__) == (summarise(error), error)

    async with Engine(tiny_vlm, allowed_media_domains=["127.0.0.1"]) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(expect_death, user({"type": "image", "image": origin.hang()}))
            await origin.wait_until(requests=1)
            monkeypatch.setattr(owner, name, raising(error))
            tasks.start_soon(expect_death, user(image(1)))
            await engine.wait_until_dead()
        await expect_death("Hi")
        await until_idle(engine)
        assert (engine.check_health(), engine.shutdown_started) == (False, False)
    assert (engine.engine_dead, engine.fatal_error) == (True, error)


async def test_a_step_that_fails_inside_a_tower_is_fatal_too(tiny_vlm, monkeypatch):
    gate = Gate(monkeypatch, SlicedLinear, "forward")
    async with Engine(tiny_vlm) as engine, engine.stream(user(image(1))) as encoding:
        await gate.reached()
        monkeypatch.setattr(CpuRunner, "execute", raising(RuntimeError("broken")))
        async with engine.stream("Hi"):
            gate.open()
            with pytest.raises(EngineDeadError, match="broken"):
                await encoding.read_all()


async def test_a_hang_is_fatal_but_idleness_is_not(tiny_llm, monkeypatch):
    gate = Gate(monkeypatch, CpuRunner, "execute")
    async with Engine(tiny_llm, stall_timeout=0.2) as engine:
        await until(lambda: "lag_seconds_count 5" in engine.metrics() or engine.engine_dead)
        assert engine.check_health()
        with pytest.raises(EngineDeadError, match="TimeoutError: no progress"):
            await engine.generate("Hi")
    gate.open()  # leaving did not wait for the hung thread


async def test_a_tower_layer_counts_as_progress(tiny_vlm, monkeypatch):
    seen, forward = [], SlicedLinear.forward
    async with Engine(tiny_vlm) as engine:
        spy = lambda *a, **k: seen.append(engine._thread.progress) or forward(*a, **k)  # noqa: E731
        monkeypatch.setattr(SlicedLinear, "forward", spy)
        await engine.generate(user(image(1, detail="low")), greedy())
    assert len(set(seen)) == len(seen) == 10


async def test_admission_is_limited_and_ids_are_unique(tiny_llm):
    async with Engine(tiny_llm, max_requests=2) as engine:
        async with engine.stream("Hi", greedy(4000), request_id="a"):
            with pytest.raises(InvalidRequestError, match="still running"):
                await engine.generate("Hi", request_id="a")
            async with engine.stream("Hi", greedy(4000)):
                with pytest.raises(OverloadedError):
                    await engine.generate("Hi")
        assert (await engine.generate("Hi", greedy(), request_id="a")).finish_reason == "length"


@pytest.mark.parametrize("grace", [60, 0])
async def test_draining(tiny_llm, monkeypatch, grace):
    gate = Gate(monkeypatch, CpuRunner, "execute")
    async with Engine(tiny_llm, shutdown_timeout=grace) as engine:
        async with engine.stream("Hi", greedy()) as running, anyio.create_task_group() as tasks:
            tasks.start_soon(engine.drain)
            await until(lambda: engine.shutdown_started)
            assert (engine.check_health(), engine.engine_dead) == (False, False)
            with pytest.raises(UnavailableError, match="shutting down"):
                await engine.generate("Hi")
            if grace:
                gate.open()
                assert (await running.read_all()).finish_reason == "length"
            else:
                with pytest.raises(UnavailableError):
                    await running.read_all()
                gate.open()
