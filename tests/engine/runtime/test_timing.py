"""A request's stages account for its wall time, and a delay shows in the stage that caused it."""

import threading
import time
from itertools import pairwise

import anyio
import pytest
from msgspec.structs import replace

from bench.harness.inputs import draw_image, image_part, image_part_bytes, user
from engine import Engine, Interval, InvalidRequestError, Recorder, Timing
from engine._api.timing import merge_timelines
from engine._inputs.prompts import PromptRenderer
from engine._models.families.smolvlm import SmolVlmImageProcessor
from engine._models.towers.slices import SlicedLinear
from engine._runner.cpu import CpuRunner
from engine._runtime.memory import MemoryBudget
from tests.engine.asking import Gate, greedy, image, lined_up, until
from tests.frontends.peers import png

pytestmark = pytest.mark.anyio

GATES = {
    "tokenize": (PromptRenderer, "render", 0),
    "preprocess": (SmolVlmImageProcessor, "process", 0),
    "encode": (SlicedLinear, "forward", 3),
    "prefill": (CpuRunner, "execute", 0),
    "decode": (CpuRunner, "execute", 20),
}


def stage_at(timeline, instant):
    [stage] = [each.stage for each in timeline if each.start <= instant < each.end]
    return stage


def stages(record):
    return [interval.stage for interval in record.timeline]


def assert_accounts_for(timeline, timing):
    assert all(earlier.end == later.start for earlier, later in pairwise(timeline))
    assert all(interval.start <= interval.end for interval in timeline)
    assert timing.total == pytest.approx(timeline[-1].end - timeline[0].start, abs=1e-6)


def test_overlapping_timelines_give_each_instant_to_one_stage():
    download = [Interval("tokenize", 0, 1), Interval("fetch", 1, 6)]
    text = [Interval("queue", 0.5, 2), Interval("prefill", 2, 3)]
    later = [Interval("decode", 8, 9)]
    merged = merge_timelines([download, text, later])
    assert Timing.of(merged) == Timing(tokenize=0.5, queue=2.5, fetch=4, prefill=1, decode=1)
    assert [each.start for each in merged] == [0, 0.5, 1, 2, 3, 6, 8]
    assert merge_timelines([]) == []


@pytest.mark.parametrize("aborted", [False, True], ids=["finished", "aborted"])
async def test_a_delay_shows_in_its_stage(tiny_vlm, aborted):
    async with Engine(tiny_vlm, num_speculative_tokens=0) as engine:
        for seed, (stage, gated) in enumerate(GATES.items()):
            chat = user(image(seed), image(seed + 100), "What?")
            outputs = []

            async def ask(chat=chat, outputs=outputs):
                outputs.append(await engine.generate(chat, greedy(30), request_id="it"))

            with pytest.MonkeyPatch.context() as patch, Recorder() as recorder:
                gate = Gate(patch, *gated)
                before = time.monotonic()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(ask)
                    await gate.reached()
                    held_at = time.monotonic()
                    if aborted:
                        engine.abort("it")
                    gate.open()
            [record] = recorder.records
            assert before <= record.timeline[0].start <= record.timeline[-1].end <= time.monotonic()
            assert stage_at(record.timeline, held_at) == stage
            assert_accounts_for(record.timeline, record.timing)
            assert outputs[0].timing == record.timing == recorder.timing()
            assert record.outcome == ("abort" if aborted else "length")
            assert stages(record)[-1] == (stage if aborted else "decode")
            await until(lambda: not engine.stats().requests_running)


async def test_downloads_in_parallel_count_once_and_cached_images_are_not_encoded(tiny_vlm, origin):
    gate = threading.Event()
    files = [image_part_bytes(image_part(png(seed))) for seed in range(3)]
    chat = user(*(image_part(origin.serve(file, gate=gate)) for file in files), "What?")
    async with Engine(tiny_vlm, allowed_media_domains="127.0.0.1") as engine:
        with Recorder() as recorder:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(engine.generate, chat, greedy())
                await until(lambda: len(origin.requests) == 3)
                held_at = time.monotonic()
                gate.set()
            await engine.generate(chat, greedy())
            with pytest.raises(InvalidRequestError):
                await engine.generate(user(image_part(origin.url("/missing"))), greedy())
    first, again, failed = recorder.records
    assert stage_at(first.timeline, held_at) == "fetch"
    for record in recorder.records:
        assert_accounts_for(record.timeline, record.timing)
    assert first.timing.encode > 0 == again.timing.encode
    assert again.timing.fetch and again.timing.prefill
    assert failed.outcome == "invalid" and failed.timing.fetch > 0 == failed.timing.prefill


async def test_waiting_for_the_encoder_is_queueing_unless_it_has_the_same_image(
    tiny_vlm, monkeypatch
):
    async with Engine(tiny_vlm) as engine:
        gate = Gate(monkeypatch, SlicedLinear, "forward", 1)
        with Recorder() as recorder:
            async with engine.stream(user(image(1, detail="low")), greedy()) as first:
                await gate.reached()
                async with (
                    engine.stream(user(image(1, detail="low"), "?"), greedy()) as same,
                    engine.stream(user(image(2, detail="low")), greedy()) as other,
                ):
                    # The scheduler takes both in when it has finished this slice of the tower.
                    next_gate = Gate(monkeypatch, type(engine._thread), "_report", 1)
                    gate.open()
                    await next_gate.reached()
                    held_at = time.monotonic()
                    next_gate.open()
                    for stream in (first, same, other):
                        await stream.read_all()
    by_id = {record.request_id: record.timeline for record in recorder.records}
    found = [stage_at(by_id[stream.request_id], held_at) for stream in (first, same, other)]
    assert found == ["encode", "encode", "queue"]


async def test_waiting_for_memory_is_queueing(tiny_vlm, monkeypatch):
    reserve, waiting, freed = MemoryBudget.reserve_work, anyio.Event(), anyio.Event()

    async def reserve_once_freed(self, size):
        waiting.set()
        await freed.wait()
        return await reserve(self, size)

    monkeypatch.setattr(MemoryBudget, "reserve_work", reserve_once_freed)
    async with Engine(tiny_vlm) as engine:
        with Recorder() as recorder:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(engine.generate, user(image(1)), greedy())
                await waiting.wait()
                held_at = time.monotonic()
                freed.set()
    assert stage_at(recorder.timeline(), held_at) == "queue"


async def test_a_preempted_request_queues_and_prefills_again(tiny_llm):
    async with Engine(tiny_llm, kv_cache_memory_bytes=12 * 6144) as engine:
        with Recorder() as recorder:
            await lined_up(engine, ["Hi"] * 6, greedy(90))
        num_preemptions = engine.stats().preemptions_total
    assert sum(record.num_preemptions for record in recorder.records) == num_preemptions > 0
    for record in recorder.records:
        assert_accounts_for(record.timeline, record.timing)
        if record.num_preemptions:
            assert "decode queue prefill" in " ".join(stages(record))
        else:
            assert stages(record) == ["tokenize", "queue", "prefill", "decode"]


async def test_each_choice_and_input_has_its_own_timing(tiny_vlm):
    async with Engine(tiny_vlm, max_num_seqs=1) as engine:
        with Recorder() as choices:
            async with engine.streams(user(image(1)), greedy(), n=2) as streams:
                deltas = [delta async for delta in streams[0]]
                last = await streams[1].read_all()
                assert streams[1].timing == last.timing
        with Recorder() as inputs:
            embeddings = await engine.embed(["Hi", user({"type": "image", "image": draw_image(2)})])
        [relevance] = await engine.rerank("Hi", ["Ho"])

    *earlier, first = [delta.timing for delta in deltas]
    assert earlier == [None] * len(earlier)
    assert last == replace(last, timing=first) and not last != replace(last, timing=first)  # noqa: SIM202
    assert last != replace(last, text="other")
    assert first.preprocess == last.timing.preprocess > 0
    assert last.timing.queue > first.prefill  # There is a place for one of them at a time.
    assert choices.timing().total == pytest.approx(last.timing.total)
    text, picture = [embedding.timing for embedding in embeddings]
    assert picture.encode > 0 == text.encode
    assert text.prefill > 0 == text.decode
    assert relevance.timing.prefill > 0
    assert_accounts_for(inputs.timeline(), inputs.timing())


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_stages_are_the_same_on_a_gpu(tiny_vlm, on_gpu):
    async with on_gpu(
        tiny_vlm, max_num_seqs=1, max_num_batched_tokens=16, enforce_eager=True
    ) as engine:
        with Recorder() as recorder:
            await engine.generate(user(image(1, detail="low")), greedy(2))
    [record] = recorder.records
    assert stages(record)[-5:] == ["queue", "encode", "queue", "prefill", "decode"]
