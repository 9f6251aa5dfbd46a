"""What the tests of the CUDA path share, beside the fixtures in `conftest.py`."""

import os

import numpy as np
import pytest

from bench.harness.inputs import user, video_uri
from tests.engine.asking import greedy, image, lined_up, logprobs

HAS_GPU = not os.environ.get("TRITON_INTERPRET")

_SAMPLING = [
    {},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9, "presence_penalty": 1},
    {"regex": "[a-z]+"},
    {"prompt_logprobs": 1},
]


async def ask_about_everything(engine, text_alone=True):
    """One chat for each kind of input that the model takes, all at once and sampled in turn in
    each way that has its own code on the device."""
    takes = engine.info.placeholder_token_ids
    chats = ["Hi", "abc " * 30] if text_alone else []
    if "image" in takes:
        chats += [user(image(1, (70, 200)), "What?"), user(image(2), "and", image(3), "Which?")]
    if "video" in takes:
        chats.append(user({"type": "video_url", "video_url": {"url": video_uri(1)}}, "What?"))
    if "audio" in takes and text_alone:
        samples = np.random.default_rng(1).normal(0, 0.1, 16000).astype(np.float32)
        chats.append(user({"type": "audio", "audio": (samples, 16000)}, "What?"))
    params = [greedy(6, **_SAMPLING[n % len(_SAMPLING)]) for n in range(len(chats))]
    return await lined_up(engine, chats, params)


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.token_ids == wanted.token_ids
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)
