"""Adapters come and go while an engine serves, and those that no step has cost nothing."""

import json
import shutil

import pytest

from bench.harness.inputs import user
from engine import LLM, AdapterNotFoundError, Engine, InvalidRequestError, OverloadedError
from engine._models.adapters.matmul import LoraMatmul
from engine._models.adapters.store import AdapterStore
from engine._ops.cpu import _kernels
from engine._ops.device import DeviceOps
from engine._ops.reference.kernels import TorchKernels
from engine._runner.cpu import CpuRunner
from tests.engine.asking import Gate, assert_matches, greedy, image, together, until
from tests.engine.trained import SMALL, update_json, with_adapter

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

CHAT = user(image(1, (64, 64)), "What is this? " * 3)
SETTINGS = SMALL | {"allow_runtime_lora": True}


@pytest.fixture(scope="module")
def trained(tiny_vlm, tmp_path_factory):
    """Two adapters for all linear layers, each as its folder and its reply to `CHAT`."""
    folders = [tmp_path_factory.mktemp("lora") for _ in range(2)]
    return [
        (folder, with_adapter(tiny_vlm, folder, seed=seed).greedy(CHAT, 4))
        for seed, folder in enumerate(folders)
    ]


@pytest.fixture
def freed(monkeypatch):
    """The numbers of the adapters whose weights have been freed."""
    numbers = []
    remove = AdapterStore.remove

    def spy(store, number):
        remove(store, number)
        numbers.append(number)

    monkeypatch.setattr(AdapterStore, "remove", spy)
    return numbers


async def test_a_running_request_keeps_its_weights_and_a_reloaded_name_has_none_of_them(
    tiny_vlm, trained, monkeypatch, freed
):
    (first, first_reply), (second, second_reply) = trained
    async with Engine(tiny_vlm, lora_modules={"a": first}, **SETTINGS) as engine:
        gate = Gate(monkeypatch, CpuRunner, "execute", after=1)
        async with engine.stream(CHAT, greedy(4), adapter="a") as stream:
            await gate.reached()
            await engine.unload_lora_adapter("a")
            assert not engine.adapters
            with pytest.raises(InvalidRequestError, match="none named 'a'"):
                await engine.generate(CHAT, adapter="a")
            gate.open()
            assert_matches(await stream.read_all(), first_reply)
        await until(lambda: freed == [1])

        await engine.load_lora_adapter("a", second)
        assert engine.adapters == {"a": str(second)}
        assert_matches(await engine.generate(CHAT, greedy(4), adapter="a"), second_reply)
        stats = engine.stats()
        assert stats.cached_tokens_total == stats.encoder_cache_hits_total == 0

        async with engine.stream(CHAT, greedy(4), adapter="a") as stream:
            await engine.load_lora_adapter("a", first, load_inplace=True)
            assert_matches(await engine.generate(CHAT, greedy(4), adapter="a"), first_reply)
            assert_matches(await stream.read_all(), second_reply)
        await until(lambda: freed == [1, 2])


@on_asyncio
async def test_a_bad_adapter_changes_nothing(tiny_vlm, trained, tmp_path, monkeypatch, freed):
    (first, first_reply), (second, _) = trained
    damages = {
        "use_dora": lambda folder: update_json(folder / "adapter_config.json", use_dora=True),
        "not valid": lambda folder: update_json(folder / "adapter_config.json", lora_alpha="x"),
        "no readable": lambda folder: (folder / "adapter_model.safetensors").write_text("x"),
        "template": lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"),
        "has no adapter_config": lambda folder: (folder / "adapter_config.json").unlink(),
    }
    async with Engine(tiny_vlm, served_model_name="base", **SETTINGS) as engine:
        await engine.load_lora_adapter("a", first)
        for index, (words, damage) in enumerate(damages.items()):
            folder = shutil.copytree(second, tmp_path / str(index))
            damage(folder)
            with pytest.raises(InvalidRequestError, match=f"^lora_path: .*{words}"):
                await engine.load_lora_adapter("a", folder, load_inplace=True)
        for name, words in (("a", "load_inplace"), ("base", "own name"), ("", "length")):
            with pytest.raises(InvalidRequestError, match=f"^lora_name: .*{words}"):
                await engine.load_lora_adapter(name, second)
        with pytest.raises(AdapterNotFoundError, match="not a folder"):
            await engine.load_lora_adapter("b", tmp_path / "missing")
        with pytest.raises(AdapterNotFoundError, match="no adapter named 'b'"):
            await engine.unload_lora_adapter("b")

        def out_of_memory(*args):
            raise MemoryError

        monkeypatch.setattr(LoraMatmul, "pack", out_of_memory)
        with pytest.raises(OverloadedError, match="no memory"):
            await engine.load_lora_adapter("a", second, load_inplace=True)
        assert freed and engine.adapters == {"a": str(first)}
        assert_matches(await engine.generate(CHAT, greedy(4), adapter="a"), first_reply)


def test_llm_loads_an_adapter_with_its_own_template(tiny_vlm, trained, tmp_path):
    folder = shutil.copytree(trained[0][0], tmp_path / "a")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "{{ messages[0].content[0].text }}"})
    )
    with LLM(tiny_vlm, **SETTINGS) as llm:
        llm.load_lora_adapter("a", folder)
        [tuned] = llm.chat("Hi", greedy(1), adapter="a", use_tqdm=False)
        [plain] = llm.chat("Hi", greedy(1), use_tqdm=False)
        assert tuned.usage.prompt_tokens <= 3 < plain.usage.prompt_tokens
        llm.unload_lora_adapter("a")
        with pytest.raises(InvalidRequestError, match="none named 'a'"):
            llm.chat("Hi", adapter="a")


async def test_it_is_off_by_default(tiny_vlm):
    with pytest.raises(InvalidRequestError, match="allow_runtime_lora"):
        await Engine(tiny_vlm).load_lora_adapter("a", "folder")


@on_asyncio
async def test_64_unused_adapters_add_no_call_to_the_c_kernels(tiny_vlm, trained, monkeypatch):
    work = []
    replay = _kernels.replay

    def count_replayed(context, tape):
        work.append(len(tape))
        replay(context, tape)

    def counting(name, kernel):
        return lambda *arguments: work.append(name) or kernel(*arguments)

    monkeypatch.setattr(_kernels, "replay", count_replayed)
    for name in ("linear", "multiply_by", "lora"):
        monkeypatch.setattr(_kernels, name, counting(name, getattr(_kernels, name)))
    # The chunks of a prefill follow the clock, unless the prompt is shorter than any.
    chat = user("Hi")

    async def work_for(engine, **options):
        work.clear()
        await engine.encode(image(2, (64, 64)), **options)
        await engine.generate(chat, greedy(4), **options)
        return list(work)

    settings = SMALL | {"num_speculative_tokens": 0}
    async with Engine(tiny_vlm, **settings) as engine:
        base_work = await work_for(engine)
    adapters = {str(index): trained[0][0] for index in range(64)}
    async with Engine(tiny_vlm, lora_modules=adapters, **settings) as engine:
        assert await work_for(engine) == base_work
        assert "lora" in await work_for(engine, adapter="63")


@on_asyncio
async def test_torchs_kernels_multiply_by_only_the_adapters_of_a_step(
    tiny_vlm, trained, monkeypatch
):
    used = set()
    linear = TorchKernels.linear

    def spy(kernels, x, weight, *arguments):
        used.add(id(weight))
        return linear(kernels, x, weight, *arguments)

    monkeypatch.setattr(TorchKernels, "linear", spy)
    monkeypatch.setattr("engine._ops.fastest._cpu_ops", lambda *_: DeviceOps())
    adapters = {str(index): trained[0][0] for index in range(4)}
    async with Engine(tiny_vlm, lora_modules=adapters, **SMALL) as engine:
        counts = []
        for names in ([None], ["1"], ["1", "3"]):
            used.clear()
            await together(engine, ["Hi"] * len(names), greedy(2), [{"adapter": n} for n in names])
            counts.append(len(used))
    base, one, two = counts
    assert two - one == one - base > 0
