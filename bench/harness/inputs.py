"""Pictures and messages, made from seeds."""

import base64
import io
from typing import Any

import av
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


def photo(seed: int, width: int, height: int) -> str:
    """With a sensor's grain, which is what makes a photo's JPEG large and slow to decode."""
    grain = np.random.default_rng(seed).integers(-6, 7, (height, width, 1), np.int16)
    pixels = (np.asarray(picture(seed, width, height)) + grain).clip(0, 255).astype(np.uint8)
    return data_uri(Image.fromarray(pixels))


def video_uri(seed: int) -> str:
    """Three seconds of a small clip."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2)
        stream.width, stream.height = 64, 48
        for number in range(6):
            pixels = np.asarray(picture(seed * 6 + number, 64, 48))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return f"data:video/mp4;base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part(url: str, detail: str = "low") -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*parts: str | dict[str, Any]) -> list[dict[str, Any]]:
    """A chat of one message. Strings become text parts."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
