"""Measures what a large model needs, on a CPU: quantised weights, two ranks, and LoRA adapters."""

import asyncio
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from bench.checkpoints import full_size, quantised_copies
from bench.harness.in_process import greedy, random_prompts, time_decode_step
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, foveal
from bench.harness.workloads import NUM_STORY_TOKENS, fresh_seeds, story_chats
from engine import Engine

# This is Qwen3-VL-8B's decoder, with an eighteenth of its layers and of its vocabulary.
_DECODER_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_hidden_layers": 2,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "vocab_size": 151936 // 18,
}
_AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 128}
_NUM_DECODE_STEPS = 64
_NUM_ADAPTERS = 64


async def run(options: Namespace) -> list[Row]:
    """Return the speed and memory of quantised weights and ranks, and the cost of adapters."""
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        bf16_model = full_size.text_model(folder / "bf16", "qwen3", **_DECODER_SIZES)
        empty_model = full_size.text_model(folder / "empty", "qwen3")
        awq_model = _write_awq(bf16_model, folder / "awq")
        rows = await _compare_quantised_speeds(bf16_model, awq_model, options.rounds)
        rows += _measure_memory(bf16_model, awq_model, empty_model)
        rows += await _measure_adapters(folder, options.rounds)
    return rows


def _write_awq(source: Path, folder: Path) -> Path:
    tensors, _ = quantised_copies.quantise(quantised_copies.read(source), _AWQ_CONFIG)
    return quantised_copies.write(source, folder, tensors, quantization_config=_AWQ_CONFIG)


async def _compare_quantised_speeds(bf16_model: Path, awq_model: Path, rounds: int) -> list[Row]:
    awq_times = []
    int8_times = []
    fp8_times = []
    async with (
        Engine(awq_model, device="cpu") as awq_engine,
        Engine(bf16_model, quantization="int8") as int8_engine,
        Engine(bf16_model, device="cpu", quantization="fp8") as fp8_engine,
    ):
        for prompt in random_prompts(rounds, 16):
            awq_times.append(await time_decode_step(awq_engine, [prompt], _NUM_DECODE_STEPS))
            int8_times.append(await time_decode_step(int8_engine, [prompt], _NUM_DECODE_STEPS))
            fp8_times.append(await time_decode_step(fp8_engine, [prompt], _NUM_DECODE_STEPS))
    return [
        row("one stream: 4 bits / int8", ratios(int8_times, awq_times), at_least=1.3),
        row("one stream: FP8 / int8", ratios(int8_times, fp8_times)),
    ]


def _private_bytes(model: Path, num_ranks: int) -> list[int]:
    """Start a server, and return each process's resident memory, less its shared pages."""
    settings = {"model": model, "device": "cpu", "tensor_parallel_size": num_ranks}
    with Server(foveal(), settings) as server:
        server.wait_until_ready()
        memories = [process.memory_info() for process in server.processes()]
    return [memory.rss - memory.shared for memory in memories]


def _measure_memory(bf16_model: Path, awq_model: Path, empty_model: Path) -> list[Row]:
    """Measure what each process holds once it is ready, beyond what a near-empty model needs."""
    tensors = quantised_copies.read(bf16_model)
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    layer_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if "layers" in name)
    unquantised_bytes = total_bytes - layer_bytes

    overheads = _private_bytes(empty_model, num_ranks=2)
    bytes_by_rank = _private_bytes(bf16_model, num_ranks=2)
    awq_bytes = _private_bytes(awq_model, num_ranks=1)[0]

    awq_layer_bytes = awq_bytes - overheads[0] - unquantised_bytes
    rows = [row("the layers' memory: 4 bits / bf16", awq_layer_bytes / layer_bytes, at_most=0.3)]
    for rank, (rank_bytes, overhead) in enumerate(zip(bytes_by_rank, overheads, strict=True)):
        share = (rank_bytes - overhead) / total_bytes
        rows.append(row(f"rank {rank} of 2: share of the weights", share, at_most=0.6))
    return rows


async def _measure_adapters(folder: Path, rounds: int) -> list[Row]:
    """Compare an engine that has 64 adapters with one that has none, with real weights.

    Each adapter has every projection of the decoder. Four folders are each loaded under 16 names,
    and each name has its own copy of the weights.
    """
    folders = [folder / name for name in "abcd"]
    adapters = {str(index): folders[index % 4] for index in range(_NUM_ADAPTERS)}
    no_adapters = [None] * 16
    four_adapters = list(adapters)[:4] * 4
    seeds = fresh_seeds()
    base_times = []
    unused_times = []
    lora_times = []
    async with Engine(SMOLVLM, device="cpu") as base_engine:
        assert base_engine.info
        base_tensors = quantised_copies.read(Path(base_engine.info.folder))
        for seed, adapter_folder in enumerate(folders):
            quantised_copies.adapter(base_tensors, adapter_folder, rank=16, seed=seed)
        async with Engine(SMOLVLM, device="cpu", lora_modules=adapters) as lora_engine:
            for _ in range(rounds + 1):
                seed = next(seeds)
                base_times.append(await _time_stories(base_engine, seed, no_adapters))
                unused_times.append(await _time_stories(lora_engine, seed, no_adapters))
                lora_times.append(await _time_stories(lora_engine, seed, four_adapters))
    # The first round only warms up.
    unused_speeds = ratios(base_times[1:], unused_times[1:])
    lora_speeds = ratios(base_times[1:], lora_times[1:])
    return [
        row("16 streams beside 64 unused adapters / the base", unused_speeds, at_least=0.97),
        row("16 streams over four adapters of rank 16 / the base", lora_speeds, at_least=0.75),
    ]


async def _time_stories(engine: Engine, seed: int, adapters: Sequence[str | None]) -> float:
    """Return the seconds for a batch that has one request for each entry of `adapters`."""
    chats = story_chats(seed, len(adapters))
    start = time.monotonic()
    requests = [
        engine.generate(chat, greedy(NUM_STORY_TOKENS), adapter=adapter)
        for chat, adapter in zip(chats, adapters, strict=True)
    ]
    await asyncio.gather(*requests)
    return time.monotonic() - start
