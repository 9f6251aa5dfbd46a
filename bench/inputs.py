"""Pictures and messages, made from seeds."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw


def picture(seed: int, width: int = 1024, height: int = 768) -> Image.Image:
    """Shapes on a smooth background. No two tiles of it, and no two seeds, look the same."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8))
    image = coarse.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(6):
        x, y, size = (random.random(3) * [width, height, min(width, height) / 3]).tolist()
        draw.ellipse((x, y, x + size, y + size), tuple(random.integers(0, 256, 3).tolist()))
    return image


def data_uri(image: Image.Image, kind: str = "JPEG") -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part(url: str, detail: str = "low") -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*parts: str | dict[str, Any]) -> list[dict[str, Any]]:
    """A chat of one message. Strings become text parts."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
