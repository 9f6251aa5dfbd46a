"""What Foveal is measured against: `transformers`, and the limits of the machine.

All of it runs in the benchmark's own process. A floor is the time that some work would take if
only the machine's memory bandwidth, or only its arithmetic, limited it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import media
from bench.harness.inputs import Chat, image_part_bytes
from bench.harness.models import SMOLVLM


def time_call(work: Callable[[], object], num_tries: int = 1) -> float:
    """Return the seconds that the fastest of `num_tries` calls takes."""
    times = []
    for _ in range(num_tries):
        start = time.monotonic()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.monotonic() - start)
    return min(times)


def measure_bandwidth() -> float:
    """Return the bytes a second that the CPU reads, from far more memory than any cache holds.

    It takes the faster of two ways to read: a sum, and a dot product.
    """
    data = torch.ones(2, 1 << 27)
    sum_seconds = time_call(data.sum, num_tries=10)
    dot_seconds = time_call(lambda: data[0] @ data[1], num_tries=10)
    return data.nbytes / min(sum_seconds, dot_seconds)


def measure_flops() -> float:
    """Return the floating-point operations a second of the fastest large matmul that torch has.

    That is mostly oneDNN's, in bf16 where the CPU has that.
    """
    size = 2048
    x = torch.rand(size, size)
    seconds = [time_call(lambda: x @ x, num_tries=3)]
    for dtype in _onednn_dtypes():
        matmul = partial(torch.nn.functional.linear, x.to_mkldnn(dtype), x.to_mkldnn(dtype))
        seconds.append(time_call(matmul, num_tries=10))
    return 2 * size**3 / min(seconds)


def _onednn_dtypes() -> list[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return []
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and torch.cpu.get_capabilities().get("avx512_bf16"):
        return [torch.bfloat16]
    return [torch.float32]


def tile_flops(config: Any) -> int:
    """Return the floating-point operations in the matmuls of a tower's layers, for one tile."""
    num_patches = (config.image_size // config.patch_size) ** 2
    hidden_size = config.hidden_size
    # These count the multiply-adds of one patch in one layer.
    projections = 4 * hidden_size * hidden_size
    mlp = 2 * hidden_size * config.intermediate_size
    attention = 2 * hidden_size * num_patches
    return int(2 * config.num_hidden_layers * num_patches * (projections + mlp + attention))


class TransformersBaseline:
    """A model in `transformers`, in fp32, which answers with plain `generate`."""

    def __init__(self, model: str = SMOLVLM) -> None:
        self.processor: Any = transformers.AutoProcessor.from_pretrained(model)
        self.processor.tokenizer.padding_side = "left"
        self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )

    def generate(self, chats: list[Chat], num_tokens: int) -> int:
        """Answer the chats in one padded batch, and return their number of prompt tokens.

        Each chat is one message, whose images come before its text.
        """
        images = []
        prompts = []
        for [message] in chats:
            *image_parts, text_part = message["content"]
            images.append([media.decode_image(image_part_bytes(part)) for part in image_parts])
            placeholders = [{"type": "image"}] * len(image_parts)
            chat = [message | {"content": [*placeholders, text_part]}]
            prompts.append(self.processor.apply_chat_template(chat, add_generation_prompt=True))

        image_options = {}
        if any(images):
            image_options = {"images": images, "do_image_splitting": False}
        inputs = self.processor(text=prompts, padding=True, return_tensors="pt", **image_options)
        self.model.generate(
            **inputs,
            do_sample=False,
            use_cache=True,
            min_new_tokens=num_tokens,
            max_new_tokens=num_tokens,
        )
        return int(inputs["attention_mask"].sum())
