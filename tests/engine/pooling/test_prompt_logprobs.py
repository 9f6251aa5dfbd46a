import pytest
import torch

from bench.harness.inputs import user
from engine import Engine, RawPrompt
from tests.engine.asking import greedy, image, lined_up, until_idle
from tests.engine.oracle import oracle

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
async def test_they_are_those_of_transformers_whatever_is_cached(checkpoint, monkeypatch, kind):
    monkeypatch.setattr("engine._runner.queries._MAX_LOGITS", 2000)
    reference, chat = oracle(checkpoint(kind)), user("Look at this. " * 3, image(1), "What is it?")
    inputs = reference.inputs(chat)
    with torch.inference_mode():
        values = reference.model(**inputs).logits[0, :-1].log_softmax(-1)
    ids = inputs["input_ids"][0]
    own = values.gather(1, ids[1:, None])
    async with Engine(checkpoint(kind), max_num_batched_tokens=30) as engine:
        plain = await engine.generate(chat, greedy(3))
        output = await engine.generate(chat, greedy(3, prompt_logprobs=2, return_token_ids=True))
        single = await engine.generate(RawPrompt([5]), greedy(1, prompt_logprobs=0))
    assert (plain.prompt_logprobs, plain.prompt_token_ids) == (None, None)
    assert (output.token_ids, output.prompt_token_ids) == (plain.token_ids, ids.tolist())
    first, *rest = output.prompt_logprobs
    assert (first.token_id, first.logprob, first.rank) == (ids[0], 0, None)
    assert [each.token_id for each in single.prompt_logprobs] == [5]
    assert [each.token_id for each in rest] == ids[1:].tolist()
    assert [each.logprob for each in rest] == pytest.approx(own[:, 0].tolist(), abs=1e-3)
    assert [each.rank for each in rest] == pytest.approx(
        ((values > own).sum(1) + 1).tolist(), abs=1
    )
    assert [[o.token_id for o in each.top] for each in rest] == values.topk(2).indices.tolist()


async def test_a_preempted_prompt_goes_on_where_it_was(tiny_llm):
    prompts = [RawPrompt("ab" * 8), RawPrompt("cde" * 26)]
    params = [greedy(40), greedy(1, prompt_logprobs=0)]
    async with Engine(tiny_llm) as engine:
        expected = await engine.generate(prompts[1], params[1])
        cache_bytes = 6 * engine._inputs._model.layout.block_bytes
    async with Engine(
        tiny_llm, kv_cache_memory_bytes=cache_bytes, max_num_batched_tokens=40
    ) as engine:
        _, output = await lined_up(engine, prompts, params)
        assert engine.stats().preemptions_total
        await until_idle(engine)
    values = [[each.logprob for each in o.prompt_logprobs[1:]] for o in (output, expected)]
    assert values[0] == pytest.approx(values[1], abs=1e-4)
