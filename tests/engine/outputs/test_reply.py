"""What a reply's text holds, and when the reply ends."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.checkpoints import tiny
from engine import RepetitionDetectionParams, SamplingParams
from engine._api.results import join
from engine._models.tokenizer import Tokenizer
from engine._outputs.repetition import RepetitionDetector
from engine._outputs.reply import Reply
from engine._sampling.sampler import Sample

TOKENIZER = Tokenizer(tiny.byte_tokenizer(["<doc>", "</doc>", "<end>"]).backend_tokenizer)
KEPT = {"skip_special_tokens": False}
WITH_STOP = {"include_stop_str_in_output": True}
LOOPS = {"repetition_detection": {"max_pattern_size": 3, "min_count": 3}}


def said(script, **params):
    reply, outputs = Reply(SamplingParams(**params), [0], TOKENIZER, TOKENIZER.encode("<end>")), []
    for token in TOKENIZER.encode(script):
        outputs.append(reply.next(Sample(token), 0))
        if outputs[-1].finish_reason:
            break
    return join(outputs)


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({}, "é. b"),
        (KEPT, "<doc>é.</doc> b"),
        (KEPT | {"stop": "</doc>"}, "<doc>é."),
        (KEPT | WITH_STOP | {"stop": "</doc>"}, "<doc>é.</doc>"),
        (KEPT | WITH_STOP, "<doc>é.</doc> b<end>"),
        (WITH_STOP | {"stop": ". "}, "é. "),
        (WITH_STOP | {"stop_token_ids": TOKENIZER.encode(".")}, "é."),
    ],
)
def test_special_tokens_and_stops_are_kept_on_request(params, text):
    output = said("<doc>é.</doc> b<end>", **params)
    assert (output.text, output.finish_reason) == (text, "stop")


def test_a_loop_ends_the_reply_with_all_of_its_text():
    output = said("xababababab<end>", stop="bb", **LOOPS)
    assert (output.text, output.finish_reason) == ("xababab", "repetition")
    assert output.stop_reason == "repetition_detected"
    assert said("xababababab<end>", min_tokens=9, **LOOPS).text == "xabababab"
    assert said("xaaa", max_tokens=4, **LOOPS).finish_reason == "length"
    assert said("aaaa<end>", repetition_detection={}).finish_reason == "stop"


@given(st.lists(st.integers(0, 1), max_size=30), *map(st.integers, (0, 3, 2), (3, 5, 4)))
def test_a_loop_is_a_pattern_that_ends_the_tokens_so_many_times(tokens, min_size, max_size, count):
    repetition = RepetitionDetector(RepetitionDetectionParams(max_size, min_size, count))
    for end, token in enumerate(tokens, 1):
        seen, sizes = tokens[:end], range(max(min_size, 1), min(max_size, end // count) + 1)
        loops = any(seen[-size * count :] == seen[-size:] * count for size in sizes)
        assert repetition.loops_with(token) == loops
