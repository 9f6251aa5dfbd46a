"""The GPU benchmark in process: a reply against `transformers`, the kernels' times, and speed."""

import asyncio
import time
import traceback
from pathlib import Path
from typing import Any, TextIO

import msgspec
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from bench.checkpoints import random_model
from bench.harness.inputs import picture, user
from bench.harness.load_generator import photos, text
from bench.harness.report import Row, row
from bench.suites.model import greedy
from engine import Engine, Output

_TOKENS = 32


def compare(folder: Path, profile_file: Path, shrunk: bool, name: str = "") -> list[Row]:
    """`name` starts that of each figure."""
    random_model.install()
    chat = user({"type": "image", "image": picture(0, 320, 200)}, "What is this?")
    cache = "64MiB" if shrunk else None
    engine = Engine(folder, max_num_seqs=64, max_model_len=4096, kv_cache_memory_bytes=cache)
    output, speeds = asyncio.run(_ask(engine, chat, profile_file, shrunk))
    kept = torch.cuda.memory_reserved() / 2**30 if torch.cuda.is_available() else 0
    assert engine.info is not None
    model = random_model.in_transformers(folder, getattr(torch, engine.info.dtype))
    rows = [
        row("mean error of a log-probability", error(folder, model, chat, output), at_most=0.1),
        row("GPU memory that a closed engine keeps, GiB", kept, at_most=0.5),
    ]
    return [msgspec.structs.replace(each, name=name + each.name) for each in rows + speeds]


async def _ask(
    engine: Engine, chat: Any, profile_file: Path, shrunk: bool
) -> tuple[Output, list[Row]]:
    async with engine:
        output = await engine.generate(chat, msgspec.structs.replace(greedy(_TOKENS), logprobs=0))
        speeds = await _speeds(engine, 32 if shrunk else 1)
        with open(profile_file, "w", buffering=1) as file:
            try:
                await _profile(engine, file, 2 if shrunk else 64)
            except Exception:  # many containers allow no profiler, and the reply still counts
                traceback.print_exc(file=file)
    return output, speeds


async def _speeds(engine: Engine, divisor: int) -> list[Row]:
    async def seconds(count: int, length: int, tokens: int) -> float:
        chats = [text(length // divisor) for _ in range(-(-count // divisor))]
        params, start = greedy(-(-tokens // divisor)), time.perf_counter()
        await asyncio.gather(*(engine.generate(each, params) for each in chats))
        return time.perf_counter() - start

    firsts = [1000 * await seconds(1, 2048, 1) for _ in range(5)]
    rates = {count: count * 128 / await seconds(count, 128, 128) for count in (1, 64)}
    return [
        row("in process, first token for a prompt of 2,048, ms", firsts),
        *(row(f"in process, {count} streams, tokens/s", rate) for count, rate in rates.items()),
    ]


async def _profile(engine: Engine, file: TextIO, streams: int) -> None:
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    loads = {"one stream": [text(128)], f"{streams} streams": [text(128) for _ in range(streams)]}
    loads |= {"a prompt of 2,048": [text(2048)], "a picture": photos(1)}
    for name, chats in loads.items():
        params = greedy(_TOKENS if "stream" in name else 1)
        with profile(activities=[activity]) as kernels:
            await asyncio.gather(*(engine.generate(each, params) for each in chats))
        times = kernels.key_averages().table("self_device_time_total", 25, max_name_column_width=70)
        print(name, times, sep="\n", file=file)


def error(folder: Path, model: Any, chat: Any, output: Output) -> float:
    """Our reply, scored by `transformers`. In bf16, near ties go either way."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reply = torch.tensor([output.token_ids])
    tails = {"input_ids": reply, "attention_mask": reply * 0 + 1, "mm_token_type_ids": reply * 0}
    for name, tail in tails.items():
        inputs[name] = torch.cat([inputs[name], tail], dim=1)
    with torch.inference_mode():
        logits = model(**inputs.to(model.device)).logits[0, -reply.shape[1] - 1 : -1].float().cpu()
    expected = logits.log_softmax(-1).gather(1, reply.T)[:, 0]
    ours = torch.tensor([token.logprob for token in output.logprobs or ()])
    return float((ours - expected).abs().mean())
