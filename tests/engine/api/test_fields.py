"""Only a slip of the pen is taken for a known field."""

import pytest

from engine import InvalidRequestError, ignored_fields

KNOWN = ("model", "content", "seed", "max_tokens", "reasoning", "reasoning_effort", "temperature")


@pytest.mark.parametrize("slip", ["temprature", "max_token", "maxTokens", "sede", "models"])
def test_a_slip_is_refused(slip):
    with pytest.raises(InvalidRequestError, match="did you mean"):
        ignored_fields({slip: 1, "max_tokens": None}, KNOWN, {})


@pytest.mark.parametrize(
    "other", ["reasoning_format", "reasoning_id", "speed", "models", "context"]
)
def test_another_servers_field_is_passed_over(other):
    assert ignored_fields({"model": "a", "content": "b", other: 1}, KNOWN, {}) == [other]
