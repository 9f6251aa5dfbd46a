"""Compares decoding with and without speculation, on real weights. The replies must be the same."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import anyio

from bench.harness.drawn_pages import receipt, report
from bench.harness.inputs import TOPICS, Chat, user
from bench.harness.models import DOCLING, SMOLLM, SMOLVLM
from bench.harness.report import Row, row
from engine import Engine, SamplingParams, Settings


def _object_schema(**properties: Any) -> dict[str, Any]:
    """Return the JSON schema of an object that has exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


_TEXT = {"type": "string", "maxLength": 30}
_PRICE = {"type": "number", "minimum": 0, "maximum": 999, "multipleOf": 0.01}
_ITEM = _object_schema(
    description=_TEXT, quantity={"type": "integer", "minimum": 1, "maximum": 99}, unit_price=_PRICE
)
_RECEIPT_SCHEMA = _object_schema(
    merchant_name=_TEXT,
    purchase_date={"type": "string", "format": "date"},
    line_items={"type": "array", "items": _ITEM, "minItems": 1, "maxItems": 5},
    total_amount=_PRICE,
    payment_method={"enum": ["cash", "card"]},
)


class _Request(NamedTuple):
    prompt: str | Chat
    params: SamplingParams


def _quotation_requests(seed: int) -> list[_Request]:
    """Ask for a text to be repeated, so that the reply can be drafted from the prompt."""
    _, [page_text] = report([seed], num_paragraphs=2)
    text_before_table = page_text[: page_text.index(" Item Depot")]
    prompt = f"Repeat the following text word for word.\n\n{text_before_table}"
    return [_Request(prompt, SamplingParams(temperature=0, max_tokens=160))]


def _receipt_requests(seed: int) -> list[_Request]:
    """Ask for a receipt as JSON, of which the schema fixes a large part."""
    image = {"type": "image", "image": receipt(seed), "detail": "low"}
    params = SamplingParams(temperature=0, max_tokens=300, json_schema=_RECEIPT_SCHEMA)
    return [_Request(user(image, "Give this receipt as JSON."), params)]


def _page_requests(seed: int) -> list[_Request]:
    """Ask for a page as `foveal convert` does, with its text as the prediction."""
    pdf, [page_text] = report([seed])
    chat = user({"type": "file", "file": pdf}, "Convert this page to docling.")
    params = SamplingParams(
        temperature=0,
        max_tokens=2000,
        skip_special_tokens=False,
        stop="</doctag>",
        prediction=page_text,
    )
    return [_Request(chat, params)]


def _prose_requests(seed: int, num_requests: int = 1) -> list[_Request]:
    """Ask for sampled prose, for which speculation must cost next to nothing."""
    topics = [TOPICS[(seed + index) % len(TOPICS)] for index in range(num_requests)]
    params = SamplingParams(temperature=0.8, seed=seed, max_tokens=128, ignore_eos=True)
    return [_Request(f"Explain {topic}.", params) for topic in topics]


class _Workload(NamedTuple):
    name: str
    model: str
    make_requests: Callable[[int], list[_Request]]  # It takes a seed.
    min_speedup: float


_WORKLOADS = (
    _Workload("a quotation", SMOLLM, _quotation_requests, min_speedup=2),
    _Workload("free prose", SMOLLM, _prose_requests, min_speedup=0.97),
    _Workload(
        "16 streams of prose", SMOLLM, partial(_prose_requests, num_requests=16), min_speedup=0.97
    ),
    _Workload("a receipt schema", SMOLVLM, _receipt_requests, min_speedup=1.5),
    _Workload("a page with a text layer", DOCLING, _page_requests, min_speedup=1.5),
)


class _Decoded(NamedTuple):
    """The replies to one batch, and the time from the first token of any to the last of all."""

    replies: list[list[int]]
    seconds: float


async def run(options: Namespace) -> list[Row]:
    """Return the speed and the share of drafted tokens for each workload."""
    rows = []
    for workload in _WORKLOADS:
        rows += await _compare(workload, options.rounds)
    return rows


async def _decode(engine: Engine, requests: list[_Request]) -> _Decoded:
    first_token_times = []
    replies: list[list[int]] = [[] for _ in requests]

    async def read_reply(request: _Request, token_ids: list[int]) -> None:
        async with engine.stream(request.prompt, request.params) as stream:
            first_output = await anext(stream)
            first_token_times.append(time.monotonic())
            rest = await stream.read_all()
            token_ids.extend([*first_output.token_ids, *rest.token_ids])

    async with anyio.create_task_group() as tasks:
        for request, token_ids in zip(requests, replies, strict=True):
            tasks.start_soon(read_reply, request, token_ids)
    return _Decoded(replies, time.monotonic() - min(first_token_times))


async def _compare(workload: _Workload, rounds: int) -> list[Row]:
    default_num_drafts = Settings().num_speculative_tokens
    speedups = []
    token_rates = []
    num_differing_rounds = 0
    async with (
        Engine(workload.model, num_speculative_tokens=0) as plain_engine,
        Engine(workload.model, num_speculative_tokens=default_num_drafts) as speculative_engine,
    ):
        for engine in (plain_engine, speculative_engine):
            await _decode(engine, _prose_requests(0))  # This only warms up.
        stats_before = speculative_engine.stats()
        for seed in range(rounds):
            # The engines take turns to go first.
            if seed % 2 == 0:
                speculative = await _decode(speculative_engine, workload.make_requests(seed))
                plain = await _decode(plain_engine, workload.make_requests(seed))
                last = plain
            else:
                plain = await _decode(plain_engine, workload.make_requests(seed))
                speculative = await _decode(speculative_engine, workload.make_requests(seed))
                last = speculative
            if plain.replies != speculative.replies:
                num_differing_rounds += 1
            num_tokens = sum(len(reply) for reply in last.replies)
            token_rates.append(num_tokens / speculative.seconds)
            speedups.append(plain.seconds / speculative.seconds)
        stats_after = speculative_engine.stats()

    num_accepted = stats_after.accepted_tokens_total - stats_before.accepted_tokens_total
    num_generated = stats_after.generated_tokens_total - stats_before.generated_tokens_total
    return [
        row(f"{workload.name}: tokens/s", token_rates),
        row("  against no speculation", speedups, at_least=workload.min_speedup),
        row("  share of tokens that were drafted", num_accepted / num_generated),
        row("  rounds whose replies differ", num_differing_rounds, at_most=0),
    ]
