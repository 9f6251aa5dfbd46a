"""Four-bit weights, two ranks and adapters, on a CPU."""

import asyncio
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints import quantised_twins, tiny
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, foveal
from bench.harness.workloads import TEXT_TOKENS, fresh_seeds, stories
from bench.suites.model import greedy, random_prompts, step_seconds
from engine import Engine

_NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
# Qwen3-VL-8B's decoder, with an eighteenth of its layers and of its vocabulary.
_SLICE = dict(zip(_NAMES, (4096, 12288, 32, 2), strict=True))
_SLICE |= {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936 // 18}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}


def _write(folder: Path, **sizes: Any) -> Path:
    tokenizer = tiny.byte_tokenizer(["<|end|>"], eos_token="<|end|>")
    config = transformers.AutoConfig.for_model("qwen3", **tiny.text_config(tokenizer, **sizes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def run(options: Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain, empty = _write(folder / "plain", **_SLICE), _write(folder / "empty")
        stored, _ = quantised_twins.quantise(quantised_twins.read(plain), _AWQ)
        four = quantised_twins.write(plain, folder / "four", stored, quantization_config=_AWQ)
        del stored, _
        rows = await _four_bits(plain, four, options.rounds) + _memory(plain, four, empty)
        return rows + await _adapters(folder, options.rounds)


async def _four_bits(plain: Path, four: Path, rounds: int) -> list[Row]:
    times: list[list[float]] = [[], [], []]
    async with (
        Engine(four, device="cpu") as first,
        Engine(plain, quantization="int8") as second,
        Engine(plain, device="cpu", quantization="fp8") as third,
    ):
        for prompt in random_prompts(rounds, 16):
            for engine, own in zip((first, second, third), times, strict=True):
                own.append(await step_seconds(engine, [prompt], 64))
    return [
        row("one stream: 4 bits / int8", ratios(times[1], times[0]), at_least=1.3),
        row("one stream: FP8 / int8", ratios(times[1], times[2])),
    ]


def _memory(plain: Path, four: Path, empty: Path) -> list[Row]:
    """What each process holds once it is ready, over what it holds for a near-empty model."""

    def held(model: Path, ranks: int = 1) -> list[int]:
        settings = {"model": model, "device": "cpu", "tensor_parallel_size": ranks}
        with Server(foveal(), settings) as server:
            memories = (each.memory_info() for each in server.wait_until_ready().processes())
            return [each.rss - each.shared for each in memories]

    tensors, bases = quantised_twins.read(plain), held(empty, 2)
    whole = sum(each.nbytes for each in tensors.values())
    ends = sum(each.nbytes for name, each in tensors.items() if "layers" not in name)
    shares = [(own - base) / whole for own, base in zip(held(plain, 2), bases, strict=True)]
    layers = (held(four)[0] - bases[0] - ends) / (whole - ends)
    return [
        row("the layers' memory: 4 bits / bf16", layers, at_most=0.3),
        *(
            row(f"rank {n} of 2: share of the weights", s, at_most=0.6)
            for n, s in enumerate(shares)
        ),
    ]


async def _adapters(folder: Path, rounds: int) -> list[Row]:
    """On real weights. Each adapter has every projection of the decoder."""
    adapters, seeds = {name: folder / name for name in "abcd"}, fresh_seeds()
    times: list[list[float]] = [[], []]
    async with Engine(MODEL, device="cpu") as base:
        assert base.info
        for seed, own in enumerate(adapters.values()):
            quantised_twins.adapter(quantised_twins.read(Path(base.info.folder)), own, 16, seed)
        async with Engine(MODEL, device="cpu", lora_modules=adapters) as tuned:
            for _ in range(rounds + 1):
                for engine, names in ((base, [None] * 16), (tuned, [*adapters] * 4)):
                    chats, start = (
                        zip(stories(next(seeds), 16), names, strict=True),
                        time.monotonic(),
                    )
                    await asyncio.gather(
                        *(
                            engine.generate(chat, greedy(TEXT_TOKENS), adapter=n)
                            for chat, n in chats
                        )
                    )
                    times[engine is tuned].append(time.monotonic() - start)
    speeds = ratios(times[0][1:], times[1][1:])  # the first round warms up
    return [row("16 streams over four adapters of rank 16 / the base", speeds, at_least=0.75)]
