"""The GPU's runner reads any rows as the CPU's does, beside streams and a step ahead."""

import anyio
import pytest

from bench.harness.inputs import user
from engine import Engine
from tests.engine.asking import greedy, image, lined_up, until_idle

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def everything(engine):
    chats = [user(image(n), "Which? " * 4 * n) for n in range(3)]
    params = [greedy(30, bad_words=["a"], allowed_token_ids=[*range(60, 70)])]
    params += [greedy(2, prompt_logprobs=top) for top in (0, 2)]
    found = {}

    async def run(name, call, *arguments):
        found[name] = await call(*arguments)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, "outputs", lined_up, engine, chats, params)
        tasks.start_soon(run, "vectors", engine.embed, ["a", *chats, "b" * 100])
        tasks.start_soon(run, "ranking", engine.rerank, "a", ["b", [image(1)], "c" * 50])
    await until_idle(engine)
    prompts = [token for output in found["outputs"][1:] for token in output.prompt_logprobs]
    numbers = [other.logprob for token in prompts for other in (token, *token.top)]
    numbers += [value for each in found["vectors"] for value in each.vector]
    numbers += [each.logit for each in found["ranking"]]
    return [output.token_ids for output in found["outputs"]], numbers


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
async def test_scores_vectors_and_bans_are_the_cpus(checkpoint, on_gpu, kind):
    async with Engine(checkpoint(kind)) as engine:
        tokens, numbers = await everything(engine)
    async with on_gpu(checkpoint(kind)) as engine:
        assert await everything(engine) == (tokens, pytest.approx(numbers, abs=1e-3))
