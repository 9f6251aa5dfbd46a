"""Serves one checkpoint with an `Engine`, and compares its replies with those of `transformers`."""

import asyncio
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from bench.harness.cards import CARDS
from bench.harness.inputs import Chat, draw_image, user
from bench.harness.reference import GreedyReply, Reference
from engine import Engine, SamplingParams, StartupError

TOLERANCE = 1e-3
_NUM_REPLY_TOKENS = 6
_GREEDY = SamplingParams(max_tokens=_NUM_REPLY_TOKENS, temperature=0, ignore_eos=True, logprobs=0)
_CPU_SETTINGS: dict[str, Any] = {
    "device": "cpu",
    "dtype": "float32",
    "threads": 1,
    "max_model_len": 2048,
}
_GPU_SETTINGS = {
    **_CPU_SETTINGS,
    "device": "cuda",
    "num_speculative_tokens": 0,
    "kv_cache_memory_bytes": "256MiB",
    # Small steps keep the dummy runs of a GPU's start-up short.
    "max_num_seqs": 5,
    "max_num_batched_tokens": 256,
}


class Verdict(NamedTuple):
    """What became of one model type, and why."""

    kind: Literal["Exact", "Refused", "Wrong", "Not tried"]
    reason: str = ""


def _make_chats() -> list[Chat]:
    """Return the chats to compare.

    The second differs from the first only in its pixels, and the third has no text between its two
    images.
    """
    wide = {"type": "image", "image": draw_image(1, 200, 75)}
    tall = {"type": "image", "image": draw_image(2, 65, 250)}
    other = {"type": "image", "image": draw_image(3, 65, 250)}
    return [
        user(wide, "and", tall, "Which?"),
        user(wide, "and", other, "Which?"),
        user("See", tall, wide),
        user(other, "What is this? Say it in a few words, and no more than that."),
        user("No picture here, but more text than fits in a window of attention."),
    ]


def expected_replies(folder: Path) -> list[GreedyReply]:
    """Return the replies of `transformers`, or raise if they hardly depend on the images."""
    reference = Reference(folder)
    replies = [reference.greedy(chat, _NUM_REPLY_TOKENS) for chat in _make_chats()]
    if _max_difference(replies[0].logprobs, replies[1].logprobs) < 10 * TOLERANCE:
        raise ValueError("The reply hardly depends on the images")
    return replies


async def compare_simulated(folder: Path, expected: list[GreedyReply], card: str) -> Verdict:
    """Compare on a simulated GPU, where any violation counts as wrong too."""
    from bench.simulator import simulate  # It needs Triton, which not every machine has.

    with simulate(CARDS[card]) as gpu:
        verdict = await compare(folder, expected, _GPU_SETTINGS)
    if gpu.violations:
        return Verdict("Wrong", f"On the simulated GPU, {next(iter(gpu.violations))}")
    return verdict


async def compare(
    folder: Path, expected: list[GreedyReply], settings: dict[str, Any] = _CPU_SETTINGS
) -> Verdict:
    """Serve the chats, and judge the replies. Any failure but a refusal at start-up is wrong."""
    try:
        async with asyncio.timeout(300):
            served = await _serve_every_way(folder, settings)
    except StartupError as error:
        cause = str(error).removeprefix("model: it cannot be served, as ")
        return Verdict("Refused", cause[0].upper() + cause[1:])
    except Exception as error:
        return Verdict("Wrong", repr(error))
    return _judge(served, expected)


def _judge(served: dict[str, list[GreedyReply]], expected: list[GreedyReply]) -> Verdict:
    for way, replies in served.items():
        for index, (reply, expected_reply) in enumerate(zip(replies, expected, strict=True)):
            difference = _max_difference(reply.logprobs, expected_reply.logprobs)
            is_close = difference <= TOLERANCE  # This is false for NaN too.
            if reply.prompt != expected_reply.prompt:
                return Verdict("Wrong", f"Chat {index} has another prompt")
            if reply.tokens != expected_reply.tokens or not is_close:
                return Verdict("Wrong", f"Chat {index}, {way}, is off by {difference:.2g}")
    return Verdict("Exact")


async def _serve_every_way(folder: Path, settings: dict[str, Any]) -> dict[str, list[GreedyReply]]:
    """Return the replies to all the chats, for each way in which the engine can compute them."""
    served = {}
    async with Engine(folder, **settings) as engine:
        served["whole"] = [await _ask(engine, chat) for chat in _make_chats()]
        served["from the caches"] = [
            await _ask(engine, chat, expect_cached=True) for chat in _make_chats()
        ]
    chunked_settings = settings | {"max_num_batched_tokens": 13, "enable_prefix_caching": False}
    async with Engine(folder, **chunked_settings) as engine:
        served["in chunks"] = [await _ask(engine, chat) for chat in _make_chats()]
        served["in a batch"] = await asyncio.gather(*(_ask(engine, chat) for chat in _make_chats()))
    return served


async def _ask(engine: Engine, chat: Chat, expect_cached: bool = False) -> GreedyReply:
    output = await engine.generate(chat, _GREEDY)
    if expect_cached and not output.usage.cached_tokens:
        raise AssertionError("Nothing came from the prefix cache")
    prompt = list((await engine.tokenize(chat)).token_ids)
    logprobs = [token.logprob for token in output.logprobs or ()]
    return GreedyReply(prompt, output.token_ids, logprobs)


def _max_difference(logprobs: list[float], other_logprobs: list[float]) -> float:
    return float(np.abs(np.subtract(logprobs, other_logprobs)).max())
