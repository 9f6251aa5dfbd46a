"""Speculation against none, on real weights. The replies must be the same."""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import anyio

from bench.harness.drawn_pages import receipt, report
from bench.harness.inputs import user
from bench.harness.report import MODEL, Row, ratios, row
from bench.suites.documents import DOCLING
from bench.suites.model import TOPICS
from engine import Engine, SamplingParams, Settings

_WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the decoder's own kind, and better at prose


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


_TEXT = {"type": "string", "maxLength": 30}
_PRICE = {"type": "number", "minimum": 0, "maximum": 999, "multipleOf": 0.01}
_ITEM = _object(
    description=_TEXT, quantity={"type": "integer", "minimum": 1, "maximum": 99}, unit_price=_PRICE
)
_RECEIPT = _object(
    merchant_name=_TEXT,
    purchase_date={"type": "string", "format": "date"},
    line_items={"type": "array", "items": _ITEM, "minItems": 1, "maxItems": 5},
    total_amount=_PRICE,
    payment_method={"enum": ["cash", "card"]},
)
Ask = tuple[Any, SamplingParams]


def _quote(seed: int) -> list[Ask]:
    [text] = report([seed], paragraphs=2)[1]
    ask = f"Repeat the following text word for word.\n\n{text[: text.index(' Item Depot')]}"
    return [(ask, SamplingParams(temperature=0, max_tokens=160))]


def _receipt(seed: int) -> list[Ask]:
    chat = user(
        {"type": "image", "image": receipt(seed), "detail": "low"}, "Give this receipt as JSON."
    )
    return [(chat, SamplingParams(temperature=0, max_tokens=300, json_schema=_RECEIPT))]


def _page(seed: int) -> list[Ask]:
    """As `foveal convert` asks."""
    file, [text] = report([seed])
    params = SamplingParams(
        temperature=0, max_tokens=2000, skip_special_tokens=False, stop="</doctag>", prediction=text
    )
    return [(user({"type": "file", "file": file}, "Convert this page to docling."), params)]


def _prose(count: int) -> Callable[[int], list[Ask]]:
    def asks(seed: int) -> list[Ask]:
        topics = [TOPICS[(seed + n) % len(TOPICS)] for n in range(count)]
        params = SamplingParams(temperature=0.8, seed=seed, max_tokens=128, ignore_eos=True)
        return [(f"Explain {topic}.", params) for topic in topics]

    return asks


class _Workload(NamedTuple):
    name: str
    model: str
    asks: Callable[[int], list[Ask]]
    target: float


_WORKLOADS = (
    _Workload("a quotation", _WRITER, _quote, 2),
    _Workload("free prose", _WRITER, _prose(1), 0.97),
    _Workload("16 streams of prose", _WRITER, _prose(16), 0.97),
    _Workload("a receipt schema", MODEL, _receipt, 1.5),
    _Workload("a page with a text layer", DOCLING, _page, 1.5),
)


async def _decode(engine: Engine, asks: list[Ask]) -> tuple[float, list[list[int]]]:
    """Seconds from the first token of any reply to the last of all, and the replies."""
    firsts, replies = [], [list[int]() for _ in asks]

    async def read(index: int) -> None:
        async with engine.stream(*asks[index]) as stream:
            replies[index] += (await anext(stream)).token_ids
            firsts.append(time.monotonic())
            replies[index] += (await stream.read_all()).token_ids

    async with anyio.create_task_group() as tasks:
        for index in range(len(asks)):
            tasks.start_soon(read, index)
    return time.monotonic() - min(firsts), replies


async def _compare(workload: _Workload, rounds: int) -> list[Row]:
    name, model, asks, target = workload
    async with (
        Engine(model, num_speculative_tokens=0) as off,
        Engine(model, num_speculative_tokens=Settings().num_speculative_tokens) as on,
    ):
        times: dict[Engine, list[float]] = {off: [], on: []}
        differing, rates = 0, []
        for engine in times:
            await _decode(engine, _prose(1)(0))
        before = on.stats()
        for seed in range(rounds):
            replies = []
            for engine in (off, on) if seed % 2 else (on, off):
                seconds, tokens = await _decode(engine, asks(seed))
                times[engine].append(seconds)
                replies.append(tokens)
            differing += replies[0] != replies[1]
            rates.append(sum(map(len, tokens)) / times[on][-1])
        after = on.stats()
    accepted = after.accepted_tokens_total - before.accepted_tokens_total
    generated = after.generated_tokens_total - before.generated_tokens_total
    return [
        row(f"{name}: tokens/s", rates),
        row("  against no speculation", ratios(times[off], times[on]), at_least=target),
        row("  share of tokens that were drafted", accepted / generated),
        row("  rounds whose replies differ", differing, at_most=0),
    ]


async def run(options: Namespace) -> list[Row]:
    return [each for workload in _WORKLOADS for each in await _compare(workload, options.rounds)]
