"""Measures Qwen4's indexed attention on a CPU, with random weights."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
import transformers

from bench.checkpoints import full_size
from bench.harness.baseline import time_call
from bench.harness.in_process import greedy, random_prompts, time_decode_step
from bench.harness.report import Row, ratios, row
from engine import Engine

_SHORT_CONTEXT = 2048
_LONG_CONTEXT = 32768
_NUM_REPLY_TOKENS = 32
# These are four layers of the published `qwen4_exp`. They have fewer experts to choose from, a
# small n-gram table and the tiny tokenizer's vocabulary.
_FIELDS = {
    "hidden_size": 2560,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": _LONG_CONTEXT + 256,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 16,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_lowrank": 320,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 10_000,
    "split_ngram_parts": 128,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# Narrower layers keep the long prefill short. The indexer and the KV heads stay as published, so
# the context has a larger share in a step than it has in the published model.
_NARROW_FIELDS = _FIELDS | {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "hc_lowrank": 128,
}


async def run(options: Namespace) -> list[Row]:
    """Return one stream's speed against `generate`, and the cost of a long context."""
    with tempfile.TemporaryDirectory() as folder:
        model = full_size.text_model(Path(folder, "wide"), "qwen4_exp_text", **_FIELDS)
        async with Engine(model, device="cpu") as engine:
            rows = await _compare_with_generate(engine, model, options.rounds)
        model = full_size.text_model(Path(folder, "narrow"), "qwen4_exp_text", **_NARROW_FIELDS)
        async with Engine(model, device="cpu") as engine:
            return rows + await _compare_contexts(engine, options.rounds)


async def _compare_with_generate(engine: Engine, model: Path, rounds: int) -> list[Row]:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lengths = {"min_new_tokens": _NUM_REPLY_TOKENS, "max_new_tokens": _NUM_REPLY_TOKENS}
    foveal_times = []
    reference_times = []
    for prompt in random_prompts(rounds + 1, 16):
        start = time.monotonic()
        await engine.generate(prompt, greedy(_NUM_REPLY_TOKENS))
        foveal_times.append(time.monotonic() - start)
        generate = partial(reference.generate, torch.tensor([prompt.content]), **lengths)
        reference_times.append(time_call(generate))

    # The first round only warms up.
    speeds = [_NUM_REPLY_TOKENS / seconds for seconds in foveal_times[1:]]
    speedups = ratios(reference_times[1:], foveal_times[1:])
    return [row("one stream, tokens/s", speeds), row("one stream / generate", speedups, at_least=3)]


async def _compare_contexts(engine: Engine, rounds: int) -> list[Row]:
    """Time decode steps. Every round has the same prompts, so each is prefilled only once."""
    short_prompts = random_prompts(1, _SHORT_CONTEXT)
    long_prompts = random_prompts(1, _LONG_CONTEXT)
    start = time.monotonic()
    await engine.generate(long_prompts[0], greedy(1))
    prefill_speed = _LONG_CONTEXT / (time.monotonic() - start)

    short_times = []
    long_times = []
    for _ in range(rounds):
        short_times.append(await time_decode_step(engine, short_prompts, _NUM_REPLY_TOKENS))
        long_times.append(await time_decode_step(engine, long_prompts, _NUM_REPLY_TOKENS))
    return [
        row("a prompt of 32k, tokens/s", [prefill_speed]),
        row("a decode step at 2k, ms", [1000 * seconds for seconds in short_times]),
        row("a decode step at 32k / at 2k", ratios(long_times, short_times), at_most=1.5),
    ]
