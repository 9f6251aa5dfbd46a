"""One checkpoint, served by Foveal and compared with `transformers`."""

import asyncio
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from bench.harness.cards import CARDS
from bench.harness.inputs import picture, user
from bench.suites.sweep.reference import Reference, Reply
from engine import Engine, SamplingParams, StartupError

TOLERANCE = 1e-3
_TOKENS = 6
_GREEDY = SamplingParams(max_tokens=_TOKENS, temperature=0, ignore_eos=True, logprobs=0)
_ON_CPU: dict[str, Any] = {"device": "cpu", "threads": 1, "max_model_len": 2048}
# Small steps keep the dummy runs of a GPU's start-up short.
_ON_GPU = _ON_CPU | {"device": "cuda", "dtype": "float32", "num_speculative_tokens": 0}
_ON_GPU |= {"max_num_seqs": 5, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": "256MiB"}

Chat = list[dict[str, Any]]


class Verdict(NamedTuple):
    kind: Literal["Exact", "Refused", "Wrong", "Not tried"]
    reason: str = ""


def chats() -> list[Chat]:
    """The second differs from the first only in pixels, and the third has no text between two."""
    wide, tall, other = (
        {"type": "image", "image": picture(*seed_and_size)}
        for seed_and_size in ((1, 200, 75), (2, 65, 250), (3, 65, 250))
    )
    return [
        user(wide, "and", tall, "Which?"),
        user(wide, "and", other, "Which?"),
        user("See", tall, wide),
        user(other, "What is this? Say it in a few words, and no more than that."),
        user("No picture here, but more text than fits in a window of attention."),
    ]


def expected_replies(folder: Path) -> list[Reply]:
    reference = Reference(folder)
    replies = [reference.greedy(chat, _TOKENS) for chat in chats()]
    if _distance(replies[0].logprobs, replies[1].logprobs) < 10 * TOLERANCE:
        raise ValueError("The reply hardly depends on the pictures")
    return replies


async def compare_simulated(folder: Path, expected: list[Reply], card: str) -> Verdict:
    """Compare on a simulated GPU, where any violation counts as wrong too."""
    from bench.simulator import simulate  # it needs Triton, which not every machine has

    with simulate(CARDS[card]) as gpu:
        verdict = await compare(folder, expected, _ON_GPU)
    if gpu.violations:
        return Verdict("Wrong", f"On the simulated GPU, {next(iter(gpu.violations))}")
    return verdict


async def compare(
    folder: Path, expected: list[Reply], settings: dict[str, Any] = _ON_CPU
) -> Verdict:
    """Any failure but a refusal at start-up counts as wrong."""
    try:
        async with asyncio.timeout(300):
            served = await _served(folder, settings)
    except StartupError as error:
        cause = str(error).removeprefix("model: it cannot be served, as ")
        return Verdict("Refused", cause[0].upper() + cause[1:])
    except Exception as error:
        return Verdict("Wrong", repr(error))
    for way, replies in served.items():
        for number, (reply, wanted) in enumerate(zip(replies, expected, strict=True)):
            distance = _distance(reply.logprobs, wanted.logprobs)
            if reply.prompt != wanted.prompt:
                return Verdict("Wrong", f"Chat {number} has another prompt")
            if reply.tokens != wanted.tokens or not distance <= TOLERANCE:
                return Verdict("Wrong", f"Chat {number}, {way}, is off by {distance:.2g}")
    return Verdict("Exact")


async def _served(folder: Path, settings: dict[str, Any]) -> dict[str, list[Reply]]:
    served = {}
    async with Engine(folder, **settings) as engine:
        served["whole"] = [await _ask(engine, chat) for chat in chats()]
        served["from the caches"] = [await _ask(engine, chat, cached=True) for chat in chats()]
    in_chunks = settings | {"max_num_batched_tokens": 13, "enable_prefix_caching": False}
    async with Engine(folder, **in_chunks) as engine:
        served["in chunks"] = [await _ask(engine, chat) for chat in chats()]
        served["in a batch"] = await asyncio.gather(*(_ask(engine, chat) for chat in chats()))
    return served


async def _ask(engine: Engine, chat: Chat, cached: bool = False) -> Reply:
    output = await engine.generate(chat, _GREEDY)
    if cached and not output.usage.cached_tokens:
        raise AssertionError("Nothing came from the prefix cache")
    prompt = list((await engine.tokenize(chat)).token_ids)
    return Reply(prompt, output.token_ids, [token.logprob for token in output.logprobs or ()])


def _distance(ours: list[float], theirs: list[float]) -> float:
    return float(np.abs(np.subtract(ours, theirs)).max())
