"""What Foveal is measured against in this process: `transformers`, and the machine's limits."""

import base64
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import media
from bench.harness.report import MODEL


def seconds(work: Callable[[], object], tries: int = 1) -> float:
    """The shortest of the tries."""
    times = []
    for _ in range(tries):
        start = time.monotonic()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.monotonic() - start)
    return min(times)


def bandwidth(device: str = "cpu") -> float:
    """Bytes read in a second, from far more memory than any cache holds, in the faster way."""
    data = torch.ones(2, 1 << (27 if device == "cpu" else 29), device=device)
    return data.nbytes / min(seconds(data.sum, 10), seconds(lambda: data[0] @ data[1], 10))


def gemm_rate() -> float:
    """Operations in a second, in fp32."""
    matrix = torch.rand(2048, 2048)
    return 2 * 2048**3 / seconds(lambda: matrix @ matrix, 10)


def step_bytes(model: Any) -> int:
    """What a decode step must read at 16 bits a weight: the layers and the head."""
    parts = (model.get_decoder().layers, model.get_output_embeddings())
    return 2 * sum(weight.numel() for part in parts for weight in part.parameters())


def tile_operations(model: Any) -> int:
    """In the products of the tower's layers."""
    config = model.config.vision_config
    patches, width = (config.image_size // config.patch_size) ** 2, config.hidden_size
    layer = 2 * patches * width * (4 * width + 2 * config.intermediate_size + 2 * patches)
    return int(config.num_hidden_layers * layer)


class Generate:
    """Plain fp32 `generate`, with the requests of a round in one padded batch."""

    def __init__(self, model: str = MODEL) -> None:
        self.processor: Any = transformers.AutoProcessor.from_pretrained(model)
        self.processor.tokenizer.padding_side = "left"
        self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )

    def __call__(self, chats: list[Any], tokens: int) -> int:
        """Returns the number of prompt tokens."""
        images, texts = [], []
        for [message] in chats:
            *pictures, text = message["content"]
            files = [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in pictures]
            images.append([media.decode_image(file) for file in files])
            chat = [message | {"content": [{"type": "image"}] * len(files) + [text]}]
            texts.append(self.processor.apply_chat_template(chat, add_generation_prompt=True))
        options = {"images": images, "do_image_splitting": False} if any(images) else {}
        inputs = self.processor(text=texts, padding=True, return_tensors="pt", **options)
        self.model.generate(
            **inputs, do_sample=False, use_cache=True, min_new_tokens=tokens, max_new_tokens=tokens
        )
        return int(inputs["attention_mask"].sum())
