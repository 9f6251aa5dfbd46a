"""Makes images, videos and chat messages. The same seed always gives the same input."""

import base64
import io
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

Chat = list[dict[str, Any]]

# Each of these completes the prompt "Explain ...".
TOPICS = (
    "how a bicycle works",
    "why the sky is blue",
    "how to bake bread",
    "what a compiler does",
    "the history of Rome",
    "how vaccines work",
    "the rules of chess",
    "what inflation is",
    "how bees make honey",
    "how to plan a trip",
    "what a black hole is",
    "how to sort a list",
    "why leaves fall",
    "how a camera works",
    "what jazz is",
    "how rivers shape the land",
)


def draw_image(seed: int, width: int = 1024, height: int = 768) -> Image.Image:
    """Draw circles on a smooth background. No two tiles of it, and no two seeds, look the same."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (9, 12, 3), np.uint8))
    image = coarse.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    max_diameter = min(width, height) / 3
    for _ in range(6):
        x, y, diameter = (rng.random(3) * [width, height, max_diameter]).tolist()
        colour = tuple(rng.integers(0, 256, 3).tolist())
        draw.ellipse((x, y, x + diameter, y + diameter), colour)
    return image


def data_uri(image: Image.Image, kind: str = "JPEG") -> str:
    """Encode an image in the file format `kind`, and return it as a data URI."""
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part_bytes(part: dict[str, Any]) -> bytes:
    """Return the file that an `image_url` part holds as a data URI."""
    _, _, encoded = part["image_url"]["url"].partition(",")
    return base64.b64decode(encoded)


def photo(seed: int, width: int, height: int) -> str:
    """Return the data URI of a JPEG with a sensor's grain.

    The grain is what makes a photo's JPEG large and slow to decode.
    """
    grain = np.random.default_rng(seed).integers(-6, 7, (height, width, 1), np.int16)
    pixels = np.asarray(draw_image(seed, width, height)) + grain
    return data_uri(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


def video_uri(seed: int) -> str:
    """Return the data URI of a small MP4, which has six frames in three seconds."""
    num_frames = 6
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2)
        stream.codec_context.width = 64
        stream.codec_context.height = 48
        for index in range(num_frames):
            pixels = np.asarray(
                draw_image(
                    seed * num_frames + index,
                    stream.codec_context.width,
                    stream.codec_context.height,
                )
            )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return f"data:video/mp4;base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part(url: str, detail: str = "low") -> dict[str, Any]:
    """Return the content part of a chat message for the image at `url`."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*parts: str | dict[str, Any]) -> Chat:
    """Return a chat of one message from the user. Strings become text parts."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
