"""Measures what a turn costs in a conversation that gains one frame a turn, and never ends.

The models are tiny, as only tokens, tiles and memory are counted. Each conversation is held twice:
as stored responses through HTTP, and as a chat that is sent whole to an `Engine`.
"""

import io
import tempfile
from argparse import Namespace
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.checkpoints import tiny, tiny_gemma
from bench.harness.in_process import greedy
from bench.harness.inputs import data_uri, draw_image, user
from bench.harness.report import Row, row
from bench.harness.server import Server, hypercorn
from engine import Engine

_MODELS: dict[str, Callable[[Path], Path]] = {
    "attention": partial(tiny.qwen_vl, kind="qwen3_vl"),
    "windowed": tiny_gemma.gemma4,
    "hybrid": partial(tiny.qwen_vl, kind="qwen3_5"),
}
# These fill within the first half of a run, so that the second half shows whether memory is flat.
_SETTINGS: dict[str, Any] = {
    "max_model_len": 4096,
    "kv_cache_memory_bytes": "16MiB",
    "encoder_cache_bytes": "2MiB",
    "mm_processor_cache_gb": 0.03,
    "response_store_bytes": "4MiB",
}
_SYSTEM_PROMPT = "You watch a camera, and say what has changed. " * 8
_QUESTION = "And now?"
_NUM_REPLY_TOKENS = 8


class _Turn(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int


_Ask = Callable[[int], Awaitable[_Turn]]


async def run(options: Namespace) -> list[Row]:
    """Return the figures of each kind of model, through each interface."""
    rows = []
    for name, build in _MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = build(Path(folder))
            with Server(hypercorn(options.worker), {"model": model, **_SETTINGS}) as server:
                server.wait_until_ready()
                rows += await _measure(
                    f"{name}, responses",
                    _stored_conversation(server),
                    lambda: server.metrics()["encoder_tiles_total"],
                    server.worker(),
                    options.turns,
                )
            async with Engine(model, **_SETTINGS) as engine:
                rows += await _measure(
                    f"{name}, whole chat",
                    _whole_chat(engine),
                    lambda: engine.stats().encoder_tiles_total,
                    psutil.Process(),
                    options.turns,
                )
    return rows


def _stored_conversation(server: Server) -> _Ask:
    previous_id = None

    async def ask(seed: int) -> _Turn:
        nonlocal previous_id
        frame = {"type": "input_image", "image_url": data_uri(draw_image(seed, 256, 192))}
        body = {
            "instructions": _SYSTEM_PROMPT,
            "input": user(frame, _QUESTION),
            "previous_response_id": previous_id,
            "truncation": "auto",
            "max_output_tokens": _NUM_REPLY_TOKENS,
            "regex": f"[a-z]{{{_NUM_REPLY_TOKENS}}}",  # A random model's own bytes are no text.
        }
        response = server.http.post("/v1/responses", json=body).raise_for_status().json()
        previous_id = response["id"]
        usage = response["usage"]
        return _Turn(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])

    return ask


def _whole_chat(engine: Engine) -> _Ask:
    chat: list[dict[str, Any]] = [{"role": "system", "content": _SYSTEM_PROMPT}]

    async def ask(seed: int) -> _Turn:
        jpeg = io.BytesIO()
        draw_image(seed, 256, 192).save(jpeg, "JPEG")
        chat.extend(user({"type": "image", "image": jpeg.getvalue()}, _QUESTION))
        output = await engine.generate(chat, greedy(_NUM_REPLY_TOKENS), truncation="auto")
        chat.append({"role": "assistant", "content": "a" * _NUM_REPLY_TOKENS})
        return _Turn(output.usage.prompt_tokens, output.usage.cached_tokens)

    return ask


async def _measure(
    label: str, ask: _Ask, count_tiles: Callable[[], float], process: psutil.Process, num_turns: int
) -> list[Row]:
    turns = [await ask(0)]
    tiles_per_frame = count_tiles()
    turns += [await ask(seed) for seed in range(1, num_turns // 2)]
    halfway_bytes = process.memory_info().rss
    turns += [await ask(seed) for seed in range(num_turns // 2, num_turns)]

    tokens_per_turn = turns[1].num_prompt_tokens - turns[0].num_prompt_tokens
    num_computed = sum(turn.num_prompt_tokens - turn.num_cached_tokens for turn in turns)
    least_cached = min(turn.num_cached_tokens for turn in turns[1:])
    return [
        row(f"{label}: tokens in a turn", tokens_per_turn),
        row(
            f"{label}: tokens computed / that",
            num_computed / num_turns / tokens_per_turn,
            at_most=3,
        ),
        row(
            f"{label}: frames encoded in a turn",
            count_tiles() / tiles_per_frame / num_turns,
            at_most=1.05,
        ),
        row(f"{label}: fewest cached tokens", least_cached, at_least=len(_SYSTEM_PROMPT) - 16),
        row(
            f"{label}: memory, end / halfway",
            process.memory_info().rss / halfway_bytes,
            at_most=1.05,
        ),
    ]
