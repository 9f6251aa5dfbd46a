import numpy as np
import pytest
import torch
import transformers

from engine import InvalidRequestError, SamplingParams
from engine._sampling.sampler import Sampler, log_probabilities

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 1000},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"min_p": 1.0},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_draws_follow_the_distribution_of_transformers(options):
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    sampler = Sampler(SamplingParams(seed=1, **options), [0])
    counts = np.bincount([sampler.choose(LOGITS).token for _ in range(6000)], minlength=24)
    assert counts / 6000 == pytest.approx(expected, abs=0.02)
    assert not counts[expected == 0].any()


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 0.6}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.3}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),  # the prompt's token 0 counts here only
        ({"logit_bias": {3: 5}}, [3, 3, 3, 3]),
    ],
)
def test_penalties(options, tokens):
    logits = np.array([2, 1.5, 1.1, -1], np.float32)
    sampler = Sampler(SamplingParams(temperature=0, **options), [0])
    for token in tokens:
        assert sampler.choose(logits).token == token
        sampler.accept(token)
    assert logits[0] == 2


def test_log_probabilities():
    expected = torch.tensor(LOGITS).log_softmax(-1)
    tokens, values = zip(*log_probabilities(LOGITS, 5, 3), strict=True)
    assert list(tokens) == [5, *expected.topk(3).indices.tolist()]
    assert values == pytest.approx(expected[list(tokens)].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_tokens": 0},
        {"max_tokens": "5"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop": [1]},
        {"logprobs": 21},
        {"logit_bias": {-1: 1}},
    ],
)
def test_a_wrong_parameter_is_named(wrong):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(wrong))}"):
        SamplingParams(**wrong)
