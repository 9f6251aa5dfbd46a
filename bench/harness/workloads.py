"""The workloads that the benchmarks send to a server, Foveal or a peer, over HTTP.

A workload is a coroutine that takes the server's URL and a seed for its inputs.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple

from bench.harness.client import TimedReply, complete_chat, disconnect, gaps, send_chat
from bench.harness.inputs import Chat, data_uri, draw_image, image_part, photo, user

NUM_STORY_TOKENS = 64
NUM_BURST_TOKENS = 32
BATCH_SIZE = 16
SMALL_BATCH_SIZE = 8
BURST_SIZE = 8
# Each of these is one token for the benchmarks' models.
_WORDS = ("sun", "rain", "wind", "snow", "fog")

# These name the figures that suites look up in a workload's result.
SOLO_RATE = "solo, tokens/s"
BATCH_RATE = "batch, tokens/s"
SMALL_BATCH_RATE = "8 streams, tokens/s"
PROMPT_RATE = "prompt of 1,000 words, tokens/s"
NEW_IMAGE_TTFT = "new image: first token, s"
BURST_RATE = "burst, requests/s"
BURST_TTFT = "burst: median first token, s"
LONGEST_GAP = "longest gap beside 4 images, s"
GAP_RATIO = "that gap, in usual gaps"


class WorkloadResult(NamedTuple):
    """The figures of one run of a workload, by name, and the replies that they came from."""

    figures: dict[str, float]
    replies: list[TimedReply]


def fresh_seeds() -> Iterator[int]:
    """Return seeds of which none comes twice, so that no cache can answer a later round.

    They are shuffled, because a peer may remember an earlier run. All have four digits, so that
    prompts keep their length.
    """
    return iter(random.sample(range(1000, 10_000), 9000))


def story_chats(seed: int, num_chats: int) -> list[Chat]:
    """Return requests for a story. The numbers come first, so no block is in the prefix cache."""
    return [user(f"{seed}.{index}: write a long story about a fox.") for index in range(num_chats)]


def image_chats(seed: int, num_chats: int) -> list[Chat]:
    """Return chats that each ask about a new 1024x768 JPEG."""
    urls = (data_uri(draw_image(seed * 100 + index)) for index in range(num_chats))
    return [user(image_part(url), "What is in this picture?") for url in urls]


async def solo(url: str, seed: int) -> WorkloadResult:
    """Measure the tokens a second of one request for text."""
    seconds, replies = await _send_together(url, story_chats(seed, 1), NUM_STORY_TOKENS)
    return WorkloadResult({SOLO_RATE: NUM_STORY_TOKENS / seconds}, replies)


async def batch(url: str, seed: int) -> WorkloadResult:
    """Measure the tokens a second of 16 requests for text at once."""
    seconds, replies = await _send_together(url, story_chats(seed, BATCH_SIZE), NUM_STORY_TOKENS)
    return WorkloadResult({BATCH_RATE: BATCH_SIZE * NUM_STORY_TOKENS / seconds}, replies)


async def small_batch(url: str, seed: int) -> WorkloadResult:
    """Measure the tokens a second of 8 requests for text at once."""
    chats = story_chats(seed, SMALL_BATCH_SIZE)
    seconds, replies = await _send_together(url, chats, NUM_STORY_TOKENS)
    rate = SMALL_BATCH_SIZE * NUM_STORY_TOKENS / seconds
    return WorkloadResult({SMALL_BATCH_RATE: rate}, replies)


async def prompt(url: str, seed: int) -> WorkloadResult:
    """Measure the prefill of a new prompt of 1,000 words."""
    reply = await complete_chat(url, _random_words(seed, 1000))
    return WorkloadResult({PROMPT_RATE: 1000 / reply.ttft}, [reply])


async def context(url: str, seed: int) -> WorkloadResult:
    """Measure the prefill of a new prompt of 16,000 words, and the decoding that follows it."""
    reply = await complete_chat(url, _random_words(seed, 16_000), NUM_STORY_TOKENS)
    decode_seconds = time.monotonic() - reply.chunk_times[0]
    figures = {
        "prompt of 16,000 words, tokens/s": 16_000 / reply.ttft,
        "one stream after it, tokens/s": (NUM_STORY_TOKENS - 1) / decode_seconds,
    }
    return WorkloadResult(figures, [reply])


def _random_words(seed: int, num_words: int) -> Chat:
    return user(" ".join(random.Random(seed).choices(_WORDS, k=num_words)))


async def burst(url: str, seed: int) -> WorkloadResult:
    """Measure the throughput and the time to first token of 8 new images at once."""
    seconds, replies = await _send_together(url, image_chats(seed, BURST_SIZE), NUM_BURST_TOKENS)
    median_ttft = statistics.median(reply.ttft for reply in replies)
    return WorkloadResult({BURST_RATE: BURST_SIZE / seconds, BURST_TTFT: median_ttft}, replies)


async def reuse(url: str, seed: int) -> WorkloadResult:
    """Measure the time to first token of a new image, of a follow-up, and of it after new text."""
    image = image_part(data_uri(draw_image(seed * 100)))
    chats = {
        "new image": user(image, "What is in this picture?"),
        "follow-up": user(image, "Which colours are there?"),
        "moved": user("Look at this.", image, "What is it?"),
    }
    return await _measure_ttfts(url, chats)


async def large_photo(url: str, seed: int) -> WorkloadResult:
    """Measure the time to first token of a 24 MP photo, when it is new and when it comes again."""
    image = image_part(photo(seed, 6000, 4000))
    chats = {
        "24 MP photo": user(image, "What is this?"),
        "24 MP again": user(image, "Who is there?"),
    }
    return await _measure_ttfts(url, chats)


async def full_detail(url: str, seed: int) -> WorkloadResult:
    """Measure the time to first token of a phone's photo, in as many tiles as the model takes."""
    image = image_part(photo(seed, 4032, 3024), detail="high")
    return await _measure_ttfts(url, {"12 MP photo in full detail": user(image, "What is this?")})


async def interference(url: str, seed: int) -> WorkloadResult:
    """Measure the longest gap between a stream's tokens while four new images are served."""
    chats = image_chats(seed, 4)
    stream = TimedReply()
    streaming = asyncio.create_task(send_chat(url, user("Tell a story."), 1800, into=stream))
    while len(stream.chunk_times) < 64 and not streaming.done():
        await asyncio.sleep(0.1)

    last_chunk_before_images = len(stream.chunk_times) - 1
    usual_gap = statistics.median(gaps(stream.chunk_times))
    _, replies = await _send_together(url, chats, 1)
    # The present time closes the gap that the stream is in now.
    times = [*stream.chunk_times[last_chunk_before_images:], time.monotonic()]
    await disconnect([streaming])
    longest_gap = max(gaps(times))
    return WorkloadResult({LONGEST_GAP: longest_gap, GAP_RATIO: longest_gap / usual_gap}, replies)


async def cancel(url: str, seed: int) -> WorkloadResult:
    """Measure how soon the server is free again after four requests with images are dropped.

    A client cannot see a server go idle, so it times the next image, which has to wait for that.
    """
    next_chat, *dropped_chats = image_chats(seed, 5)
    requests = [
        asyncio.create_task(send_chat(url, chat, NUM_BURST_TOKENS)) for chat in dropped_chats
    ]
    await asyncio.sleep(0.5)
    await disconnect(requests)
    return await _measure_ttfts(url, {"new image after 4 are dropped": next_chat})


async def _send_together(
    url: str, chats: list[Chat], num_tokens: int
) -> tuple[float, list[TimedReply]]:
    """Send all the chats at once, and return the seconds that they took and their replies."""
    start = time.monotonic()
    replies = await asyncio.gather(*(complete_chat(url, chat, num_tokens) for chat in chats))
    return time.monotonic() - start, replies


async def _measure_ttfts(url: str, chats: Mapping[str, Chat]) -> WorkloadResult:
    """Send the named chats one after another, and report each one's time to first token."""
    replies = {name: await complete_chat(url, chat) for name, chat in chats.items()}
    figures = {f"{name}: first token, s": reply.ttft for name, reply in replies.items()}
    return WorkloadResult(figures, list(replies.values()))


WORKLOADS: Mapping[str, Callable[[str, int], Awaitable[WorkloadResult]]] = {
    "solo": solo,
    "batch": batch,
    "small_batch": small_batch,
    "prompt": prompt,
    "context": context,
    "burst": burst,
    "reuse": reuse,
    "photo": large_photo,
    "detail": full_detail,
    "interference": interference,
    "cancel": cancel,
}
