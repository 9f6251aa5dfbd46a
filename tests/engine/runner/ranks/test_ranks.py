"""Two real ranks on gloo give one rank's answers, and neither outlives the other."""

import signal

import anyio
import psutil
import pytest
import torch

from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from bench.harness.ports import reserve_port
from bench.harness.server import Server, foveal, hypercorn
from engine import Engine, EngineDeadError, EngineError, Settings, StartupError
from engine._models.towers.slices import SlicedLinear
from engine._runner.encoder import EncoderQueue
from engine._runner.ranks import links
from tests.engine.asking import Gate, greedy, image, together, until, until_idle
from tests.engine.gpu import HAS_GPU, assert_same
from tests.engine.schemes import twins
from tests.engine.trained import with_adapter

pytestmark = pytest.mark.anyio

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": "8MiB"}
CHATS = [user(image(1), "and", image(2, (96, 160)), "Which?"), user(image(3)), user("Only text.")]


@pytest.fixture
def anyio_backend():  # the servers below use both
    return "asyncio"


def ranks_of(process):
    return [p for p in process.children(True) if any("follower" in word for word in p.cmdline())]


async def answers(engine, chats, **options):
    return await together(engine, chats, greedy(12, temperature=0.8, seed=1), **options)


async def test_recurrent_layers_experts_adapters_and_tiles(checkpoint, tmp_path, monkeypatch):
    model = checkpoint("qwen3_5_moe")
    quantised_copies.adapter(quantised_copies.read(model), tmp_path / "a", 4, 1)
    settings = SMALL | {"lora_modules": {"a": tmp_path / "a"}, "quantization": "fp8"}
    settings["allow_runtime_lora"] = True
    with_adapter(model, tmp_path / "towers", ["qkv", "linear_fc1", "linear_fc2", "o_proj"])
    async with Engine(model, **settings) as engine:
        expected = await answers(engine, CHATS) + await answers(engine, CHATS, adapter="a")
        await engine.load_lora_adapter("towers", tmp_path / "towers")
        expected += await answers(engine, CHATS[:1], adapter="towers")
    own, submit = [], EncoderQueue.submit
    monkeypatch.setattr(EncoderQueue, "submit", lambda *a: own.extend(a[1]) or submit(*a))
    async with Engine(model, tensor_parallel_size=2, **settings) as engine:
        [other] = ranks_of(psutil.Process())
        other.terminate()  # as systemd does, while rank 0 drains
        sockets = [*other.net_connections(), *psutil.Process().net_connections()]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        outputs = await answers(engine, CHATS) + await answers(engine, CHATS, adapter="a")
        assert len(own) < engine.stats().encoder_tiles_total == 3
        await engine.load_lora_adapter("towers", tmp_path / "towers")
        outputs += await answers(engine, CHATS[:1], adapter="towers")
        assert sum(tile.adapter > 0 for tile in own) == 1  # The other rank has encoded the second.
        await engine.unload_lora_adapter("towers")

        gate = Gate(monkeypatch, SlicedLinear, "forward")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.generate, user(image(4), image(5), image(6)))
            await gate.reached()
            tasks.cancel_scope.cancel()
        gate.open()
        await until_idle(engine)
        assert_same(await answers(engine, CHATS, cache_salt="cold"), expected[:3])
    assert_same(outputs, expected)
    assert listening == {"127.0.0.1"} and not other.is_running()


needs_two_gpus = pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="one GPU")


@needs_two_gpus
async def test_two_gpus_share_tiles_states_and_experts(checkpoint, on_gpu, monkeypatch):
    model = checkpoint("qwen3_5_moe")
    async with Engine(model, **SMALL) as engine:
        expected = await answers(engine, CHATS)
    own, submit = [], EncoderQueue.submit
    monkeypatch.setattr(EncoderQueue, "submit", lambda *a: own.extend(a[1]) or submit(*a))
    async with on_gpu(model, tensor_parallel_size=2, **SMALL) as engine:
        assert_same(await answers(engine, CHATS), expected)
        assert len(own) < engine.stats().encoder_tiles_total


@needs_two_gpus
async def test_four_bits_and_one_kv_head_on_two_gpus(checkpoint, tmp_path, on_gpu):
    model, _ = twins(checkpoint("wide_moe"), tmp_path, "awq")
    chats = ["Hi", "A long one. " * 9, "é" * 20]
    async with Engine(model, **SMALL) as engine:
        expected = await answers(engine, chats)
    async with on_gpu(model, tensor_parallel_size=2, stall_timeout=6, **SMALL) as engine:
        assert_same(await answers(engine, chats), expected)
        [other] = ranks_of(psutil.Process())
        other.send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="no longer answers"):
            await engine.generate("Hi")
        await until(lambda: not other.is_running())


async def test_nvfp4_fp8_and_int8_in_two_shards(checkpoint, tmp_path):
    model, _ = twins(checkpoint("wide_moe"), tmp_path, "modelopt")
    async with Engine(model, **SMALL) as engine:
        expected = await answers(engine, ["A long one. " * 9])
    async with Engine(model, tensor_parallel_size=2, **SMALL) as engine:
        assert_same(await answers(engine, ["A long one. " * 9]), expected)


async def test_two_machines(checkpoint):
    model = checkpoint("gemma4-e2b")
    async with Engine(model, **SMALL) as engine:
        expected = await answers(engine, CHATS)
    both = SMALL | {"tensor_parallel_size": 2, "nnodes": 2}
    both |= {"master_addr": "127.0.0.1", "master_port": reserve_port()}
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Engine(model, node_rank=1, **both).follow)
            async with Engine(model, **both) as engine:
                assert_same(await answers(engine, CHATS), expected)


@needs_two_gpus
async def test_two_machines_with_gpus_take_the_smaller_kv_cache(tiny_llm, on_gpu):
    both = {"tensor_parallel_size": 2, "nnodes": 2, "max_num_seqs": 2}
    both |= {"master_addr": "127.0.0.1", "master_port": reserve_port()}
    other = on_gpu(tiny_llm, node_rank=1, device="cuda:1", kv_cache_memory_bytes=30720, **both)
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other.follow)
            async with on_gpu(tiny_llm, **both) as engine:
                assert engine.info.kv_cache_tokens == 160


async def test_two_machines_with_other_decoder_weights_do_not_start(tiny_llm, tmp_path):
    tensors = quantised_copies.read(tiny_llm)
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    other = quantised_copies.write(tiny_llm, tmp_path / "other", tensors)
    both = SMALL | {"tensor_parallel_size": 2, "nnodes": 2}
    both |= {"master_addr": "127.0.0.1", "master_port": reserve_port()}

    async def follow():
        with pytest.raises(EngineError, match="rank 1 ended"):
            await Engine(other, node_rank=1, **both).follow()

    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow)
            with pytest.raises(StartupError, match="ranks 0 and 1 have different weights"):
                await Engine(tiny_llm, **both).__aenter__()


async def test_another_machine_that_falls_silent_while_loading_stops_the_start(
    tiny_llm, monkeypatch
):
    both = {"tensor_parallel_size": 2, "nnodes": 2}
    both |= {"master_addr": "127.0.0.1", "master_port": reserve_port()}
    monkeypatch.setattr(links, "_BEAT_SECONDS", 60)  # so it has one pulse
    monkeypatch.setattr(links, "_SILENT_SECONDS", 0.2)
    given = (Settings.resolve(node_rank=1, **both), 1, both["master_port"])
    async with anyio.create_task_group() as tasks:
        other = []
        tasks.start_soon(anyio.to_thread.run_sync, lambda: other.append(links.Links(*given)))
        with anyio.fail_after(60), pytest.raises(StartupError, match="rank 1 died or hung"):
            await Engine(tiny_llm, **both).__aenter__()
    other[0].close()


def test_a_rank_that_dies_ends_the_server(tiny_llm):
    with Server([*foveal(), "-tp", "2"], {"model": tiny_llm}) as server:
        server.wait_until_ready()
        [other] = ranks_of(psutil.Process(server.process.pid))
        other.kill()
        server.wait_until(lambda: server.http.get("/live").status_code == 503)
        assert "rank 1 ended with signal 9" in server.http.get("/health").json()["error"]
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert server.process.wait(60) == 1


def test_a_request_names_its_adapter_and_ranks_end_with_a_killed_server(tiny_llm, tmp_path):
    quantised_copies.adapter(quantised_copies.read(tiny_llm), tmp_path / "a", 4, 1)
    settings = {"model": tiny_llm, "served_model_name": "base", "tensor_parallel_size": 2}
    settings["lora_modules"] = f'{{"tuned": "{tmp_path / "a"}"}}'
    with Server(hypercorn("trio"), settings) as server:
        cards = server.wait_until_ready().http.get("/v1/models").json()["data"]
        assert [(c["id"], c.get("parent")) for c in cards] == [("base", None), ("tuned", "base")]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9}
        for path, body, part in (
            ("chat/completions", chat, "choices"),
            ("completions", {"prompt": "Hi", "temperature": 0}, "choices"),
            ("embeddings", {"input": "Hi"}, "data"),
        ):
            asked = [body | {"model": name} for name in ("base", "tuned")]
            base, tuned = (server.http.post(f"/v1/{path}", json=each).json() for each in asked)
            assert (base["model"], tuned["model"]) == ("base", "tuned") and base[part] != tuned[
                part
            ]
        [other] = ranks_of(psutil.Process(server.process.pid))
        other.parent().kill()
        with anyio.from_thread.start_blocking_portal() as portal:
            portal.call(until, lambda: not other.is_running() or other.status() == "zombie")


async def test_a_size_that_does_not_fit_the_heads_leaves_no_process(tiny_llm):
    with pytest.raises(StartupError, match="can be shared by 1, 2, 4 ranks"):
        await Engine(tiny_llm, tensor_parallel_size=3).__aenter__()
    assert not ranks_of(psutil.Process())


@pytest.mark.parametrize(
    ("given", "name"),
    [({"nnodes": 2}, "nnodes"), ({"node_rank": 1}, "node_rank"), ({"nnodes": 3}, "master_addr")],
)
def test_settings_that_cannot_meet(given, name):
    with pytest.raises(StartupError, match=f"^{name}: "):
        Settings.resolve(tensor_parallel_size=3, **given)
