"""Decoding on a GPU, with random weights in the shape of Qwen3-VL-8B. Needs no network."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers

from bench import baseline, tiny
from bench.inputs import picture, user
from bench.model import greedy, random_prompts, step_seconds
from bench.report import Row, ratios, row
from engine import Engine

_STEPS, _CONTEXT = 64, 193
_TEXT = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
_TEXT |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
_VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096}
_VISION |= {"num_heads": 16, "num_position_embeddings": 2304}


async def run(options: Namespace) -> list[Row]:
    if not torch.cuda.is_available():
        raise SystemExit("bench: torch finds no CUDA device")
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.qwen_vl(Path(name))  # for its processor
        config = transformers.AutoConfig.from_pretrained(folder)
        config.text_config.update(_TEXT | {"rope_parameters": _ROPE})
        config.vision_config.update(_VISION | {"deepstack_visual_indexes": [8, 16, 24]})
        with torch.device("cuda"):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16")
        for path in folder.glob("model*"):
            path.unlink()
        model.save_pretrained(folder, max_shard_size="4GB")
        return await measure(folder, model.eval(), min(options.rounds, 3))


async def measure(folder: Path, model: Any, rounds: int) -> list[Row]:
    """`model` is the checkpoint in `folder`, on the device to be measured."""
    device = model.device.type
    floor = baseline.step_bytes(model) / baseline.bandwidth(device)
    ours: dict[int, list[float]] = {1: [], 64: []}
    theirs: dict[int, list[float]] = {1: [], 64: []}
    settings = {"device": device, "max_num_seqs": 64, "kv_cache_memory_bytes": "8GiB"}
    async with Engine(folder, **settings) as engine:
        error = await _parity(engine, folder, model)
        for _ in range(rounds):
            for size in ours:
                prompts = random_prompts(size, _CONTEXT)
                ours[size].append(await step_seconds(engine, prompts, _STEPS))
                ids = torch.tensor([prompt.content for prompt in prompts], device=device)
                _, one, all_ = (_generate(model, ids, count) for count in (2, 1, 1 + _STEPS))
                theirs[size].append((all_ - one) / _STEPS)
    return [
        row("mean error of a log-probability", error, at_most=0.1),
        *(row(f"batch {size}: tokens/s", [size / t for t in ours[size]]) for size in ours),
        row("batch 1: share of the bandwidth floor", [floor / t for t in ours[1]], at_least=0.7),
        row("batch 1: speed / generate", ratios(theirs[1], ours[1])),
        row("batch 64: speed / generate", ratios(theirs[64], ours[64]), at_least=4),
    ]


def _generate(model: Any, ids: torch.Tensor, tokens: int) -> float:
    options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    return baseline.seconds(lambda: model.generate(ids, attention_mask=ids > -1, **options))


async def _parity(engine: Engine, folder: Path, model: Any) -> float:
    """Our reply about a picture, scored by `transformers`. In bf16, near ties go either way."""
    chat = user({"type": "image", "image": picture(0, 320, 200)}, "What is this?")
    output = await engine.generate(chat, msgspec.structs.replace(greedy(32), logprobs=0))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reply = torch.tensor([output.token_ids])
    tails = {"input_ids": reply, "attention_mask": reply * 0 + 1, "mm_token_type_ids": reply * 0}
    for name, tail in tails.items():
        inputs[name] = torch.cat([inputs[name], tail], dim=1)
    with torch.inference_mode():
        logits = model(**inputs.to(model.device)).logits[0, -33:-1].float().cpu()
    expected = logits.log_softmax(-1).gather(1, reply.T)[:, 0]
    ours = torch.tensor([token.logprob for token in output.logprobs or ()])
    return float((ours - expected).abs().mean())
