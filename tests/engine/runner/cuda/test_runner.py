"""The GPU's way of running steps gives the CPU's tokens. Without a GPU, it runs on CPU tensors."""

import os
import random
from functools import partialmethod

import pytest
import torch
from torch.overrides import TorchFunctionMode

from bench.inputs import user
from engine import Engine, EngineError, StartupError
from engine._models.families.smolvlm import SmolVlm
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.runner import CudaRunner
from engine._sampling.reply import Reply
from tests.engine.asking import Gate, greedy, image, lined_up, logprobs, until, until_idle

pytestmark = pytest.mark.anyio

HAS_GPU = not os.environ.get("TRITON_INTERPRET")


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes engines that use `CudaRunner`, from the first call on."""

    def make(model, interpreted=False, **settings):
        settings = {"kv_cache_memory_bytes": "4MiB", "max_num_seqs": 12} | settings
        if HAS_GPU:
            return Engine(model, device="cuda", dtype="float32", **settings)
        monkeypatch.setattr("engine._runner.startup._is_gpu", lambda ops: True)
        if interpreted:
            ops = pytest.importorskip("engine._ops.cuda.ops").CudaOps()
            monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: ops)
            monkeypatch.setattr(CudaRunner, "_warm_up", lambda *_: None)
        return Engine(model, **settings)

    return make


def mixed_params(rng, seed, history):
    params = {
        "temperature": rng.choice([0, 0.7, 1.5]),
        "seed": seed,
        "logprobs": rng.choice([0, 3]),
    }
    params |= {"top_k": rng.choice([0, 7]), "top_p": rng.choice([1, 0.8])}
    params |= {"min_p": rng.choice([0, 0.1]), "logit_bias": rng.choice([None, {40: 3}])}
    params |= {"stop": rng.choice([(), tuple("abcdefghijklmn")])}
    if history:
        params |= rng.choice(
            [{"repetition_penalty": 1.5}, {"frequency_penalty": 1}, {"regex": "[a-z]{9}"}, {}]
        )
    return greedy(rng.randrange(1, 40), **params)


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4"])
async def test_a_crowd_gets_the_cpus_tokens(checkpoint, on_gpu, kind, history):
    rng, model = random.Random(0), checkpoint(kind)
    chats = [user(*[image(n % 5, detail="low")] * (n % 2), f"Number {n}?") for n in range(20)]
    params = [mixed_params(rng, n, history) for n in range(20)]
    async with Engine(model) as engine:
        expected = await lined_up(engine, chats, params)
        room = 14 * engine._inputs._model.decoder.block_bytes
    async with on_gpu(model, kv_cache_memory_bytes=room, max_num_batched_tokens=50) as engine:
        outputs = await lined_up(engine, chats, params)
        assert engine.stats().preemptions_total
        await until_idle(engine)
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.token_ids, output.text) == (wanted.token_ids, wanted.text)
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)
        tops = [[other.token_id for other in o.logprobs[0].top] for o in (output, wanted)]
        assert tops[0] == tops[1]


async def test_the_next_step_is_launched_before_this_one_is_read(tiny_llm, on_gpu, monkeypatch):
    events, step, read, replay = [], CudaRunner.execute, Reply.next, Graphs.replay
    async with on_gpu(tiny_llm) as engine:
        monkeypatch.setattr(CudaRunner, "execute", lambda *a: events.append("s") or step(*a))
        monkeypatch.setattr(Graphs, "replay", lambda *a: events.append("g") or replay(*a))
        monkeypatch.setattr(Reply, "next", lambda *a: events.append("r") or read(*a))
        await engine.generate("Hi", greedy(3))
        await engine.generate("Ho", greedy(3, presence_penalty=1))
    assert "".join(events) == "s" + "sgr" * 3 + "sr" + "sgr" * 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_step_reads_nothing_back_from_the_device(checkpoint, on_gpu, monkeypatch):
    """With the Triton kernels, end to end."""
    model, used = checkpoint("qwen3_vl"), set()
    chat, params = user(image(1, (64, 64))), greedy(3, temperature=1, top_p=0.9, seed=1)

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            used.add(function.__name__)
            return function(*args, **kwargs or {})

    def spied(self, method, *args):
        with Spy():
            return method(self, *args)

    async with Engine(model) as engine:
        expected = await engine.generate(chat, params)
    for name in ("execute", "sample"):
        monkeypatch.setattr(CudaRunner, name, partialmethod(spied, getattr(CudaRunner, name)))
    async with on_gpu(model, interpreted=True, max_num_seqs=1) as engine:
        assert (await engine.generate(chat, params)).token_ids == expected.token_ids
    waits = {"item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "unique_consecutive"}
    assert "searchsorted" in used
    assert not used & waits


async def test_a_graph_that_differs_from_eager_is_not_used(tiny_llm, on_gpu, monkeypatch, caplog):
    def stale(step):
        output = step()
        return lambda: output

    async with Engine(tiny_llm) as engine:
        expected = await engine.generate("Hi", greedy())
    monkeypatch.setattr("engine._runner.cuda.runner.capture_graph", lambda device: stale)
    async with on_gpu(tiny_llm) as engine:
        assert (await engine.generate("Hi", greedy())).token_ids == expected.token_ids
    assert "CUDA graphs are off" in caplog.text


async def test_tiles_are_batched_and_running_out_of_memory_fails_one_request(
    tiny_vlm, on_gpu, monkeypatch
):
    sizes, encode = [], SmolVlm.encode

    def greedy_tower(self, pieces):
        sizes.append(len(pieces))
        if any(piece["pixel_values"].min() == 1 for piece in pieces):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(self, pieces)

    monkeypatch.setattr(SmolVlm, "encode", greedy_tower)
    monkeypatch.setattr("engine._runner.cuda.runner._ENCODER_BUDGET", 4 * 9)
    white = image(0, detail="low") | {"image": torch.ones(48, 48, 3).numpy()}
    async with on_gpu(tiny_vlm) as engine:
        gate = Gate(monkeypatch, CudaRunner, "execute")
        async with engine.stream("Hi", greedy(1)):
            await gate.reached()
            async with (
                engine.stream(user(white), greedy()) as doomed,
                engine.stream(user(image(1)), greedy()) as other,
            ):
                gate.open()
                with pytest.raises(EngineError, match="OutOfMemoryError"):
                    await doomed.read_all()
                assert (await other.read_all()).finish_reason == "length"
        assert engine.check_health()
    assert sizes == [4, 1, 1, 1, 1, 4, 4, 2]


async def test_an_abort_with_a_step_in_flight_leaves_nothing(tiny_llm, on_gpu):
    async with on_gpu(tiny_llm) as engine:
        async with engine.stream("Hi", greedy(900)) as stream:
            await anext(stream)
        await until_idle(engine)
        await until(lambda: not engine._thread.working)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without one")
async def test_asking_for_a_gpu_that_is_not_there(tiny_llm):
    for settings in ({"device": "cuda"}, {"dtype": "bfloat16"}):
        with pytest.raises(StartupError, match=f"^{min(settings)}: "):
            async with Engine(tiny_llm, **settings):
                pass
