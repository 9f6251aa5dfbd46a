"""Recurrent layers and experts on a CPU, on random weights in published shapes."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints import tiny
from bench.harness import baseline
from bench.harness.report import Row, ratios, row
from bench.suites.model import greedy, random_prompts, step_seconds
from engine import Engine

_SHARED = {"head_dim": 256, "num_key_value_heads": 2}
_SMALL = _SHARED | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
_SMALL |= {"num_attention_heads": 8, "linear_num_value_heads": 16, "vocab_size": 248320}
# Four layers of Qwen3.5-35B-A3B, with the tokenizer's own few words.
_MIXTURE = _SHARED | {"hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16}
_PROMPT, _REPLY = 2000, 32


def _write(folder: Path, kind: str, **sizes: Any) -> Path:
    tokenizer = tiny.byte_tokenizer(["<|end|>"], eos_token="<|end|>")
    text = tiny.text_config(tokenizer, **sizes, tie_word_embeddings=True)
    config = transformers.AutoConfig.for_model(kind, **text)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def run(options: Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        rows = await _beside_generate(Path(folder, "dense"), options.rounds)
        return rows + await _experts(Path(folder), options.rounds)


async def _beside_generate(folder: Path, rounds: int) -> list[Row]:
    """Qwen3.5-0.8B's decoder."""
    _write(folder, "qwen3_5_text", **_SMALL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = []
    async with Engine(folder, device="cpu") as engine:
        for name, length, tokens, least in (
            ("one stream", 16, _REPLY, 3),
            ("prompt", _PROMPT, 1, 1),
        ):
            ours, theirs = [], []
            for prompt in random_prompts(rounds + 1, length):
                start = time.monotonic()
                await engine.generate(prompt, greedy(tokens))
                ours.append(time.monotonic() - start)
                lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
                ids = torch.tensor([prompt.content])
                theirs.append(baseline.seconds(partial(model.generate, ids, **lengths)))
            count = tokens if tokens > 1 else length
            rows.append(row(f"{name}, tokens/s", [count / each for each in ours[1:]]))
            rows.append(row(f"{name} / generate", ratios(theirs[1:], ours[1:]), at_least=least))
    return rows


async def _experts(folder: Path, rounds: int) -> list[Row]:
    """A step that read every expert would take about eight times as long."""
    few, many = (
        _write(folder / str(count), "qwen3_5_moe_text", **_MIXTURE, num_experts=count)
        for count in (8, 128)
    )
    times: list[list[float]] = [[], []]
    async with Engine(few, device="cpu") as first, Engine(many, device="cpu") as second:
        for prompt in random_prompts(rounds, 16):
            for engine, own in zip((first, second), times, strict=True):
                own.append(await step_seconds(engine, [prompt], _REPLY))
    return [row("a step with 8 of 128 experts / 8 of 8", ratios(times[1], times[0]), at_most=1.25)]
