"""Measures recurrent layers and experts on a CPU, with random weights in published shapes."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from bench.checkpoints import full_size
from bench.harness.baseline import time_call
from bench.harness.in_process import greedy, random_prompts, time_decode_step
from bench.harness.report import Row, ratios, row
from engine import Engine

_SHARED_FIELDS = {"head_dim": 256, "num_key_value_heads": 2, "tie_word_embeddings": True}
# This is the decoder of Qwen3.5-0.8B.
_DENSE_FIELDS = {
    **_SHARED_FIELDS,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
}
# These are four layers of Qwen3.5-35B-A3B, with the tiny tokenizer's vocabulary.
_MOE_FIELDS = {
    **_SHARED_FIELDS,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
}
_NUM_REPLY_TOKENS = 32


class _Case(NamedTuple):
    """A request to time against `generate`."""

    name: str
    num_prompt_tokens: int
    num_reply_tokens: int
    min_speedup: float


_CASES = (
    _Case("one stream", num_prompt_tokens=16, num_reply_tokens=_NUM_REPLY_TOKENS, min_speedup=3),
    _Case("prompt", num_prompt_tokens=2000, num_reply_tokens=1, min_speedup=1),
)


async def run(options: Namespace) -> list[Row]:
    """Return a hybrid model's speed against `generate`, and the cost of unused experts."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        rows += await _measure_dense(Path(folder, "dense"), options.rounds)
        rows.append(await _measure_experts(Path(folder), options.rounds))
    return rows


async def _measure_dense(folder: Path, rounds: int) -> list[Row]:
    full_size.text_model(folder, "qwen3_5_text", **_DENSE_FIELDS)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = []
    async with Engine(folder, device="cpu") as engine:
        for case in _CASES:
            rows += await _compare_with_generate(engine, reference, case, rounds)
    return rows


async def _compare_with_generate(
    engine: Engine, reference: Any, case: _Case, rounds: int
) -> list[Row]:
    generate = partial(
        reference.generate,
        min_new_tokens=case.num_reply_tokens,
        max_new_tokens=case.num_reply_tokens,
    )
    foveal_times = []
    reference_times = []
    for prompt in random_prompts(rounds + 1, case.num_prompt_tokens):
        start = time.monotonic()
        await engine.generate(prompt, greedy(case.num_reply_tokens))
        foveal_times.append(time.monotonic() - start)
        input_ids = torch.tensor([prompt.content])
        reference_times.append(time_call(partial(generate, input_ids)))

    # The first round only warms up.
    foveal_times = foveal_times[1:]
    reference_times = reference_times[1:]
    is_prefill = case.num_reply_tokens == 1
    num_tokens = case.num_prompt_tokens if is_prefill else case.num_reply_tokens
    speedups = ratios(reference_times, foveal_times)
    return [
        row(f"{case.name}, tokens/s", [num_tokens / seconds for seconds in foveal_times]),
        row(f"{case.name} / generate", speedups, at_least=case.min_speedup),
    ]


async def _measure_experts(folder: Path, rounds: int) -> Row:
    """Check that a decode step reads only the experts that it uses.

    A step that read all 128 would take about eight times as long as one of the model that has 8.
    """
    small_model = full_size.text_model(
        folder / "8", "qwen3_5_moe_text", **_MOE_FIELDS, num_experts=8
    )
    large_model = full_size.text_model(
        folder / "128", "qwen3_5_moe_text", **_MOE_FIELDS, num_experts=128
    )
    small_times = []
    large_times = []
    async with (
        Engine(small_model, device="cpu") as small_engine,
        Engine(large_model, device="cpu") as large_engine,
    ):
        for prompt in random_prompts(rounds, 16):
            small_times.append(await time_decode_step(small_engine, [prompt], _NUM_REPLY_TOKENS))
            large_times.append(await time_decode_step(large_engine, [prompt], _NUM_REPLY_TOKENS))
    slowdowns = ratios(large_times, small_times)
    return row("a step with 8 of 128 experts / 8 of 8", slowdowns, at_most=1.25)
