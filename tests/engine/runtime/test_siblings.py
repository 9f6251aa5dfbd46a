"""The inputs of one call to `embed` or `rerank` share their work, and wait for one another."""

import anyio
import pytest

from bench.harness.inputs import image_part, user
from engine import Engine, InvalidRequestError, OverloadedError
from engine._inputs.prompts import PromptRenderer
from engine._models.long_text import WINDOW, LongText
from tests.engine.asking import Gate, greedy, until_idle
from tests.media import samples

pytestmark = pytest.mark.anyio

MIB = 2**20
LOOPBACK = {"allowed_media_domains": ["127.0.0.1"]}


async def test_a_long_query_or_instruction_is_tokenised_once(tiny_llm, monkeypatch):
    shared = " ".join(map(str, range(30_000)))
    documents = [f"Document {number}" for number in range(12)]
    options = {"truncate_prompt_tokens": 64, "truncation_side": "left"}
    windows = Gate(monkeypatch, LongText, "_tokenize", after=10_000)
    async with Engine(tiny_llm) as engine:
        [alone] = await engine.rerank(shared, documents[7:8], **options)
        once = windows.calls
        assert once > len(shared) // WINDOW

        results = await engine.rerank(shared, documents, **options)
        [among] = [each for each in results if each.index == 7]
        assert among.logit == pytest.approx(alone.logit, abs=1e-4)
        await engine.embed(documents, instruction=shared, **options)
        assert windows.calls == 3 * once + 2 * (len(documents) - 1)
        await until_idle(engine)


async def test_the_parts_of_a_query_are_read_once(tiny_llm):
    class Counted(dict):
        reads = 0

        def get(self, key):
            Counted.reads += 1
            return super().get(key)

    parts = [Counted(type="text", text=letter) for letter in "cats"]
    async with Engine(tiny_llm) as engine:
        [whole] = await engine.rerank("cats", ["a"])
        results = await engine.rerank(parts, ["a"] * 8)
        assert results[0].logit == pytest.approx(whole.logit, abs=1e-4)
        assert Counted.reads <= len(parts)
        with pytest.raises(InvalidRequestError, match="query: it may have 1024 parts"):
            await engine.rerank([{"type": "text", "text": "a", "tag": 1}] * 1025, ["a"])


async def test_one_call_leaves_a_text_worker_to_others(tiny_llm, monkeypatch):
    render = PromptRenderer.render
    gate = Gate(monkeypatch, PromptRenderer, "render", after=1)
    gated = PromptRenderer.render

    def only_inputs(renderer, request, *rest):
        return (render if request.prompt == "Hi" else gated)(renderer, request, *rest)

    monkeypatch.setattr(PromptRenderer, "render", only_inputs)
    async with Engine(tiny_llm, cpu_workers=2) as engine, anyio.create_task_group() as tasks:
        tasks.start_soon(engine.embed, ["a"] * 40)
        await gate.reached()
        with anyio.fail_after(30):
            assert (await engine.generate("Hi", greedy(1))).token_ids
        assert gate.calls == 2
        gate.open()


async def test_the_media_of_a_query_is_fetched_once(tiny_vlm, origin):
    query = [image_part(origin.serve(samples.make_image()))]
    async with Engine(tiny_vlm, **LOOPBACK) as engine:
        assert len(await engine.rerank(query, ["a"] * 20)) == 20
        await until_idle(engine)
    assert len(origin.requests) == 1


async def test_inputs_wait_for_the_memory_of_their_siblings(tiny_vlm, origin):
    large = samples.make_image() + bytes(3 * MIB)
    parts = [image_part(origin.serve(large + bytes(number))) for number in range(16)]
    async with Engine(tiny_vlm, media_memory_bytes=16 * MIB, **LOOPBACK) as engine:
        with engine.hold_memory() as hold:
            hold(MIB)  # as a server's request holds its body
            assert len(await engine.embed([user(part) for part in parts])) == 16
            assert len(await engine.rerank(parts[:1], [[part] for part in parts])) == 16
        assert 'outcome="error"' not in engine.metrics()
        await until_idle(engine)

        async def other_client():
            with engine.hold_memory() as hold:
                hold(13 * MIB)
                await anyio.sleep_forever()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other_client)
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(OverloadedError):
                await engine.embed([user(part) for part in parts])
            tasks.cancel_scope.cancel()
        await until_idle(engine)
