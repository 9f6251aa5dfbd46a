"""Users keep encodings, so neither their format nor a model's fingerprint may change.

The files in `released/` were written by commit 65fff60. Never write them again.
"""

import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.harness.inputs import user
from engine import Encoded, Engine, SamplingParams

pytestmark = pytest.mark.anyio

RELEASED = Path(__file__).with_name("released")
PIXELS = (np.arange(4 * 64 * 96 * 3) * 7 % 251).astype(np.uint8).reshape(4, 64, 96, 3)
IMAGE = {"type": "image", "image": PIXELS[0], "detail": "low"}
PARTS = {
    **dict.fromkeys(("smolvlm", "qwen2_vl", "qwen3_vl", "llama4", "llava"), IMAGE),
    "qwen2_5_vl": {"type": "video", "video": PIXELS, "fps": 1},
    "qwen2_audio": {"type": "audio", "audio": (PIXELS.ravel()[:8000] / 512, 16000)},
}


def with_fixed_weights(model, folder):
    """They follow from their names alone, whatever the processor and the libraries' versions."""
    shutil.copytree(model, folder)
    for shard in model.glob("*.safetensors"):
        weights = load_file(shard)
        for name, old in weights.items():
            seed = " ".join([*re.findall(r"\.(\d+)\.", name), *name.split(".")[-2:]])
            data = bytearray(hashlib.shake_128(seed.encode()).digest(old.numel()))
            noise = torch.frombuffer(data, dtype=torch.int8).view(old.shape) / 512
            weights[name] = (noise + (old.ndim == 1 and name.endswith("weight"))).bfloat16()
        save_file(weights, folder / shard.name)
    return folder


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", PARTS)
async def test_a_released_file_stands_for_its_media(checkpoint, tmp_path, kind):
    data = (RELEASED / f"{kind}.safetensors").read_bytes()
    stored, params = Encoded.from_bytes(data), SamplingParams(max_tokens=8, temperature=0)
    assert stored.to_bytes() == data
    async with Engine(with_fixed_weights(checkpoint(kind), tmp_path / "model")) as engine:
        fresh = await engine.encode(PARTS[kind])
        from_file, from_media = [
            await engine.generate(user(part, "What?"), params)
            for part in ({"type": "image_embeds", "image_embeds": data}, PARTS[kind])
        ]
    assert fresh.metadata == stored.metadata
    torch.testing.assert_close(fresh.embeddings, stored.embeddings, rtol=1e-2, atol=1e-2)
    assert from_file.token_ids == from_media.token_ids
