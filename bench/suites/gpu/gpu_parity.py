"""The GPU benchmark's checks of an `Engine` with no server: parity, speed and a kernel profile.

It runs in a child process of the benchmark.
"""

import asyncio
import math
import traceback
from pathlib import Path
from typing import Any, TextIO

import msgspec
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from bench.checkpoints import random_model
from bench.harness.in_process import greedy, time_batch
from bench.harness.inputs import Chat, draw_image, user
from bench.harness.load_generator import random_photo_chats, random_text_chat
from bench.harness.report import Row, row
from engine import Engine, Output

_NUM_REPLY_TOKENS = 32


def compare(folder: Path, profile_file: Path, shrunk: bool, prefix: str = "") -> list[Row]:
    """Check a reply against `transformers`, time the engine, and write its kernel profile.

    `prefix` starts the name of each figure.
    """
    random_model.install()
    chat = user({"type": "image", "image": draw_image(0, 320, 200)}, "What is this?")
    cache_size = "64MiB" if shrunk else None
    engine = Engine(folder, max_num_seqs=64, max_model_len=4096, kv_cache_memory_bytes=cache_size)
    output, speed_rows = asyncio.run(_run_engine(engine, chat, profile_file, shrunk))
    reserved_gib = torch.cuda.memory_reserved() / 2**30 if torch.cuda.is_available() else 0

    assert engine.info is not None
    model = random_model.in_transformers(folder, getattr(torch, engine.info.dtype))
    error = mean_logprob_error(folder, model, chat, output)
    rows = [
        row("mean error of a log-probability", error, at_most=0.1),
        row("GPU memory that a closed engine keeps, GiB", reserved_gib, at_most=0.5),
        *speed_rows,
    ]
    return [msgspec.structs.replace(figure, name=prefix + figure.name) for figure in rows]


async def _run_engine(
    engine: Engine, chat: Chat, profile_file: Path, shrunk: bool
) -> tuple[Output, list[Row]]:
    """Start the engine, and return its reply to `chat` and its speeds. Close it afterwards."""
    params = msgspec.structs.replace(greedy(_NUM_REPLY_TOKENS), logprobs=0)
    async with engine:
        output = await engine.generate(chat, params)
        speed_rows = await _measure_speeds(engine, shrink_factor=32 if shrunk else 1)
        with open(profile_file, "w", buffering=1) as file:
            try:
                await _write_profile(engine, file, num_streams=2 if shrunk else 64)
            except Exception:
                # Many containers allow no profiler, and the reply still counts.
                traceback.print_exc(file=file)
    return output, speed_rows


async def _measure_speeds(engine: Engine, shrink_factor: int) -> list[Row]:
    async def time_text(num_requests: int, num_prompt_tokens: int, num_reply_tokens: int) -> float:
        chats = [
            random_text_chat(num_prompt_tokens // shrink_factor)
            for _ in range(math.ceil(num_requests / shrink_factor))
        ]
        return await time_batch(engine, chats, math.ceil(num_reply_tokens / shrink_factor))

    ttfts_ms = [
        1000 * await time_text(1, num_prompt_tokens=2048, num_reply_tokens=1) for _ in range(5)
    ]
    rows = [row("in process, first token for a prompt of 2,048, ms", ttfts_ms)]
    for num_streams in (1, 64):
        seconds = await time_text(num_streams, num_prompt_tokens=128, num_reply_tokens=128)
        rows.append(
            row(f"in process, {num_streams} streams, tokens/s", num_streams * 128 / seconds)
        )
    return rows


async def _write_profile(engine: Engine, file: TextIO, num_streams: int) -> None:
    """Write a table of the slowest kernels for each of four loads."""
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    batch = [random_text_chat(128) for _ in range(num_streams)]
    loads = [
        ("one stream", [random_text_chat(128)], _NUM_REPLY_TOKENS),
        (f"{num_streams} streams", batch, _NUM_REPLY_TOKENS),
        ("a prompt of 2,048", [random_text_chat(2048)], 1),
        ("an image", random_photo_chats(1), 1),
    ]
    for name, chats, num_reply_tokens in loads:
        params = greedy(num_reply_tokens)
        with profile(activities=[activity]) as profiler:
            await asyncio.gather(*(engine.generate(chat, params) for chat in chats))
        table = profiler.key_averages().table(
            sort_by="self_device_time_total", row_limit=25, max_name_column_width=70
        )
        print(name, table, sep="\n", file=file)


def mean_logprob_error(folder: Path, model: Any, chat: Chat, output: Output) -> float:
    """Return how far the reply's log-probabilities are from those that `model` gives its tokens.

    The `transformers` model scores Foveal's reply, and does not generate its own, because in bf16
    a near tie goes either way.
    """
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reply_ids = torch.tensor([output.token_ids])
    reply_inputs = {
        "input_ids": reply_ids,
        "attention_mask": torch.ones_like(reply_ids),
        "mm_token_type_ids": torch.zeros_like(reply_ids),
    }
    for name, values in reply_inputs.items():
        inputs[name] = torch.cat([inputs[name], values], dim=1)

    num_reply_tokens = len(output.token_ids)
    with torch.inference_mode():
        logits = model(**inputs.to(model.device)).logits
        # The logits at each position predict the token after it.
        reply_logits = logits[0, -num_reply_tokens - 1 : -1].float().cpu()
    expected = reply_logits.log_softmax(-1).gather(1, reply_ids.T)[:, 0]
    actual = torch.tensor([token.logprob for token in output.logprobs or ()])
    return float((actual - expected).abs().mean())
