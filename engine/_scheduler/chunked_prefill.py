"""Shares a step's token budget among the running prefills. It runs on the scheduler thread."""

from operator import attrgetter

from engine._scheduler.sequence import Sequence


def chunk_prefills(prefills: list[Sequence], token_budget: int) -> dict[Sequence, int]:
    """Return how many tokens each prefill computes in this step, leaving out those with none.

    Half of the budget goes to the first, so that it never starves. The rest goes to the shortest,
    so that a question does not wait for a book. With a budget of 40, a first prompt of 900 tokens
    gets 20, then a second of 10 gets its 10, and the first gets the last 10.
    """
    chunks = dict.fromkeys(prefills, 0)
    first = prefills[0]
    chunks[first] = min(_longest_chunk(first), (token_budget + 1) // 2)
    token_budget -= chunks[first]
    for sequence in sorted(prefills, key=attrgetter("num_uncomputed_tokens")):
        num_tokens = min(token_budget, _longest_chunk(sequence) - chunks[sequence])
        chunks[sequence] += num_tokens
        token_budget -= num_tokens
    _keep_bidirectional_spans_whole(chunks)
    return {sequence: num_tokens for sequence, num_tokens in chunks.items() if num_tokens > 0}


def _longest_chunk(sequence: Sequence) -> int:
    end = min(sequence.blocks.step_limit, sequence.num_tokens)
    return end - sequence.num_computed_tokens


def _keep_bidirectional_spans_whole(chunks: dict[Sequence, int]) -> None:
    """End each chunk before the bidirectional span that it would cut.

    A span may be longer than the whole budget. So one chunk in each step that starts at such a span
    is lengthened to the span's end instead.
    """
    may_exceed_budget = True
    for sequence, num_tokens in chunks.items():
        if num_tokens == 0:
            continue
        start = sequence.num_computed_tokens
        span = sequence.bidirectional_span_across(start + num_tokens)
        if span is None:
            continue
        if may_exceed_budget and span.start <= start:
            chunks[sequence] = span.end - start
            may_exceed_budget = False
        else:
            chunks[sequence] = span.start - start
