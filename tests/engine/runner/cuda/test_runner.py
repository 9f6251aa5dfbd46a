"""The GPU's way of running steps gives the CPU's tokens. Without a GPU, one is simulated."""

import gc
import random
from functools import partialmethod

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from bench.harness.inputs import user
from engine import Engine, EngineError, StartupError
from engine._models.families.smolvlm import SmolVlmEncoder
from engine._outputs.reply import Reply
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.runner import CudaRunner
from engine._runner.cuda.steps import Steps
from engine._runner.cuda.streams import CudaStream
from engine._sampling.sampler import Sampler
from tests.engine.asking import Gate, greedy, image, lined_up, logprobs, until, until_idle
from tests.engine.gpu import HAS_GPU

pytestmark = pytest.mark.anyio

FEW_SIZES = {"max_num_seqs": 4, "num_speculative_tokens": 0}  # drafts add steps of up to 64 rows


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
            [
                {"repetition_penalty": 1.5},
                {"frequency_penalty": 1},
                {"regex": "[a-z]{9}"},
                {"min_tokens": 5, "stop_token_ids": [*range(200)]},
                {},
            ]
        )
    return greedy(rng.randrange(1, 40), **params)


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_crowd_gets_the_cpus_tokens(checkpoint, on_gpu, kind, history):
    rng, model = random.Random(0), checkpoint(kind)
    chats = [user(*[image(n % 5, detail="low")] * (n % 2), f"Number {n}?") for n in range(20)]
    params = [mixed_params(rng, n, history) for n in range(20)]
    async with Engine(model) as engine:
        expected = await lined_up(engine, chats, params)
        cache_bytes = 14 * engine._inputs._model.layout.block_bytes
    async with on_gpu(
        model, kv_cache_memory_bytes=cache_bytes, max_num_batched_tokens=50
    ) as engine:
        outputs = await lined_up(engine, chats, params)
        assert engine.stats().preemptions_total
        await until_idle(engine)
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.token_ids, output.text) == (wanted.token_ids, wanted.text)
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)
        tops = [[other.token_id for other in o.logprobs[0].top] for o in (output, wanted)]
        assert tops[0] == tops[1]


@pytest.mark.parametrize("asks", [{}, {"presence_penalty": 1}, {"regex": "[a-z]+"}])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_next_step_is_launched_before_this_one_is_read(
    tiny_llm, on_gpu, monkeypatch, asks
):
    events = []

    def record(owner, name, letter):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(letter) or method(*a))

    async with on_gpu(tiny_llm) as engine:
        (
            record(CudaRunner, "execute", "s"),
            record(Reply, "next", "r"),
            record(Sampler, "allowed", "m"),
        )
        await engine.generate("Hi", greedy(3, **asks))
    mask = "m" * ("regex" in asks)
    assert "".join(events) == f"s{mask}sr{mask}sr{mask}sr"


@pytest.mark.parametrize(
    "kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "smolvlm", "llava"]
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_every_step_and_usual_image_is_a_replay(checkpoint, on_gpu, monkeypatch, kind):
    model, replayed, run = checkpoint(kind), {}, Graphs.run
    sizes = [(70, 200), (250, 60), (128, 96)]
    images = [image(n, size) for n, size in enumerate(sizes)]
    chats = ["Hi", *(user(part, "What? " * n) for n, part in enumerate(images))]
    tower_budget = 576 if kind == "llava" else 128

    def spy(graphs, size, work):
        replayed.setdefault(graphs._name, set()).add(size in graphs)
        return run(graphs, size, work)

    async with Engine(model) as engine:
        expected = await lined_up(engine, chats, greedy())
        encoded = [(await engine.encode(part)).embeddings for part in images]
    async with on_gpu(model, tower_budget, **FEW_SIZES) as engine:
        monkeypatch.setattr(Graphs, "run", spy)
        outputs = await lined_up(engine, chats, greedy())
        assert (replayed["steps"], replayed["sampling"]) == ({True}, {True})
        ours = (await engine.encode(images[1])).embeddings
        torch.testing.assert_close(ours, encoded[1], atol=1e-3, rtol=1e-3)
    # The towers have graphs only in 16 bits. The sizes share their buffers, so each comes twice.
    async with on_gpu(
        model, tower_budget, dtype="float16", encode_only=True, encoder_cache_bytes=0
    ) as engine:
        for part, wanted in [*zip(images, encoded, strict=True)] * 2:
            ours = (await engine.encode(part)).embeddings.float()
            assert (ours - wanted).norm() < 0.01 * wanted.norm()
    assert replayed["the tower"] == {True}
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.token_ids == wanted.token_ids
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gemma4-e2b", "gemma4-experts"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_states_and_windows_are_saved_resumed_and_preempted_in_replays(
    checkpoint, on_gpu, monkeypatch, kind
):
    model, replayed, moved, run = checkpoint(kind), set(), [], Graphs.run
    chats = [user(*[image(n, detail="low")] * (n % 2), f"Number {n}? " * n) for n in range(5)]
    chats += [user(image(1, detail="low"), "And now?")]
    params = [greedy(90 - 7 * n) for n in range(len(chats))]
    follow_up = [*chats[3], {"role": "assistant", "content": "So."}, *user(image(2), "And this?")]
    load = Steps._load

    def spy(graphs, size, work):
        replayed.update([size in graphs] * (graphs._name == "steps"))
        return run(graphs, size, work)

    def spy_load(steps, size, step):
        written, read = np.hsplit(step.state_tables, 2)
        moved.append((written != read).any() if written.size else step.window_starts.any())
        load(steps, size, step)

    async def ask(engine):
        outputs = await lined_up(engine, chats, params)
        await engine.generate(chats[3], greedy(1))
        return [*outputs, await engine.generate(follow_up, greedy())]

    async with Engine(model) as engine:
        expected, layout = await ask(engine), engine._inputs._model.layout
    longest = max(each.usage.prompt_tokens + len(each.token_ids) for each in expected)
    cache_bytes = (
        layout.blocks_needed(longest, longest) + layout.state_blocks
    ) * layout.block_bytes
    async with on_gpu(
        model, kv_cache_memory_bytes=cache_bytes, max_num_batched_tokens=40
    ) as engine:
        monkeypatch.setattr(Graphs, "run", spy)
        monkeypatch.setattr(Steps, "_load", spy_load)
        outputs = await ask(engine)
        assert engine.stats().preemptions_total and outputs[-1].usage.cached_tokens
        await until_idle(engine)
    assert replayed == {True} and any(moved)
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.token_ids == wanted.token_ids
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_more_penalised_requests_than_slots_take_turns(tiny_llm, on_gpu):
    chats, params = [f"Number {n}" for n in range(6)], greedy(12, repetition_penalty=2)
    async with Engine(tiny_llm) as engine:
        expected = await lined_up(engine, chats, params)
    async with on_gpu(tiny_llm, max_num_batched_tokens=2) as engine:
        outputs = await lined_up(engine, chats, params)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in expected]


@pytest.mark.parametrize("where", ["step", "sampling"])
async def test_running_out_of_memory_fails_requests_and_not_the_engine(
    tiny_llm, on_gpu, monkeypatch, where
):
    run = Graphs.run

    def tight(graphs, size, work):
        if graphs._name.startswith(where) and size.rows > (1 if where == "sampling" else 32):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(graphs, size, work)

    async with on_gpu(tiny_llm) as engine:
        expected = await engine.generate("Hi", greedy(), cache_salt="first")
        monkeypatch.setattr(Graphs, "run", tight)
        gate = Gate(monkeypatch, CudaRunner, "execute")
        async with (
            engine.stream("Hi", greedy()) as short,
            engine.stream("Ho" * 30, greedy()) as long,
        ):
            gate.open()
            with pytest.raises(EngineError, match="out of memory"):
                await long.read_all()
            if where == "step":
                assert (await short.read_all()).token_ids == expected.token_ids
        await until_idle(engine)
        assert (await engine.generate("Hi", greedy())).token_ids == expected.token_ids


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_leaving_frees_the_weights_and_caches_at_once(checkpoint, on_gpu, monkeypatch, dies):
    workspaces = HAS_GPU * (128 << 20)  # cuBLAS keeps one for each stream
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        async with on_gpu(checkpoint("qwen3_vl"), kv_cache_memory_bytes="256MiB") as engine:
            await engine.generate(user(image(1)), greedy(repetition_penalty=2))
            assert torch.cuda.memory_allocated() > before + (256 << 20)
            if dies:
                monkeypatch.setattr(Steps, "_load", lambda *_: 1 / 0)
                with pytest.raises(EngineError, match="ZeroDivisionError"):
                    await engine.generate(user(image(2)), greedy())
        assert torch.cuda.memory_allocated() <= before + workspaces
        assert engine.engine_dead == dies
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "kind",  # the others take minutes in the interpreter
    ["qwen3_vl", *["qwen3_5_moe", "llama4", "gemma4-experts", "gemma4-e2b"] * HAS_GPU],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_step_reads_nothing_back_from_the_device(checkpoint, monkeypatch, kind):
    """With the Triton kernels, end to end. The simulated device runs no kernel, so without a GPU
    this is on CPU tensors in Triton's interpreter."""
    model, used = checkpoint(kind), set()
    chat = user(image(1, (64, 64)) if kind == "qwen3_vl" else "Hi")
    params = greedy(3, temperature=1, top_p=0.9, seed=1)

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
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": "4MiB"}
    if HAS_GPU:
        settings |= {"device": "cuda", "dtype": "float32"}
    else:
        ops = pytest.importorskip("engine._ops.cuda.device").CudaOps()
        monkeypatch.setattr("engine._runner.startup._is_gpu", lambda ops: True)
        monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: ops)
        # The dummy runs would take minutes in the interpreter.
        monkeypatch.setattr(Graphs, "check_kernels", lambda *_: None)
        monkeypatch.setattr(GpuMemory, "needed_by", lambda *_: 0)
    async with Engine(model, enforce_eager=True, **settings) as engine:
        assert engine.info.kernels == "triton"
        assert (await engine.generate(chat, params)).token_ids == expected.token_ids
    waits = {"item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "unique_consecutive"}
    assert {"searchsorted", "topk"} <= used
    assert "sort" not in used
    assert not used & waits


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("fault", ["is stale", "raises"])
@pytest.mark.parametrize("part", ["sampling", "the tower", "steps"])
async def test_a_graph_that_fails_stops_the_start_up(tiny_vlm, on_gpu, monkeypatch, part, fault):
    def faulty(work):
        output = work().clone() if fault == "is stale" else 1 / 0
        return lambda: output

    def capture_badly(graphs, *args):
        with monkeypatch.context() as patch:
            if graphs._name == part:
                patch.setattr(CudaStream, "recorder", lambda stream: faulty)
            capture(graphs, *args)

    capture = Graphs.capture
    monkeypatch.setattr(Graphs, "capture", capture_badly)
    cause = "differs from an eager run" if fault == "is stale" else "ZeroDivisionError"
    with pytest.raises(StartupError, match=f"^enforce_eager: .* of {part} .*{cause}.*set enforce_"):
        async with on_gpu(tiny_vlm, tower_budget=18, dtype="bfloat16", **FEW_SIZES):
            pass


async def test_tiles_are_batched_and_running_out_of_memory_fails_one_request(
    tiny_vlm, on_gpu, monkeypatch
):
    sizes, encode = [], SmolVlmEncoder.prepare

    def greedy_tower(self, pieces, dtype):
        sizes.append(len(pieces))
        if any(piece["pixel_values"].min() == 255 for piece in pieces):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(self, pieces, dtype)

    white = image(0, detail="low") | {"image": torch.ones(48, 48, 3).numpy()}
    async with on_gpu(tiny_vlm, tower_budget=4 * 9) as engine:
        monkeypatch.setattr(SmolVlmEncoder, "prepare", greedy_tower)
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
async def test_asking_for_a_gpu_that_is_not_there(tiny_llm, caplog):
    for device in ("cuda", "cuda:1"):
        with pytest.raises(StartupError, match=r"^device: "):
            async with Engine(tiny_llm, device=device):
                pass
    async with Engine(tiny_llm, dtype="half", kv_cache_dtype="fp8") as engine:
        assert engine.info.dtype == "float32" and "float16 is ignored" in caplog.text
        assert "kv_cache_dtype fp8 is ignored" in caplog.text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("impl", ["auto", "transformers"])
async def test_an_fp8_cache_holds_more_and_gives_nearly_the_same(
    tiny_vlm, on_gpu, monkeypatch, impl, anyio_backend
):
    sizes, firsts = [], []
    for kind in ("auto", "fp8"):
        given = {"kv_cache_dtype": kind, "model_impl": impl, "max_num_seqs": 1}
        async with on_gpu(tiny_vlm, enforce_eager=True, **given) as engine:
            sizes.append(engine.info.kv_cache_tokens)
            firsts.append(logprobs(await engine.generate(user(image(0), "Hi"), greedy(1))))
    assert sizes[1] // sizes[0] == 4  # from fp32
    assert firsts[1] != firsts[0] and np.allclose(*firsts, atol=0.2)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_enforce_eager_records_no_graph(tiny_llm, on_gpu, monkeypatch, anyio_backend):
    recorded = []
    monkeypatch.setattr(CudaStream, "recorder", recorded.append)
    async with on_gpu(tiny_llm, enforce_eager=True) as engine:
        assert len((await engine.generate("Hi", greedy(3))).token_ids) == 3
    assert not recorded
