import pytest

from engine._scheduler.pace import Pace


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def after_steps(prefill_rate, decode_seconds):
    clock = Clock()
    pace = Pace(clock)
    pace.record_step(100, has_prefill=True, started_at=-100 / prefill_rate)
    pace.record_step(1, has_prefill=False, started_at=-decode_seconds)
    return pace, clock


@pytest.mark.parametrize(("rate", "tokens"), [(10, 48), (250, 125), (1000, 256), (8000, 800)])
def test_a_prefill_alone_is_short_but_large_enough_to_be_efficient(rate, tokens):
    pace, _ = after_steps(rate, 0.1)
    assert pace.prefill_limit(0) == tokens


def test_a_prefill_beside_decodes_gets_what_the_encoder_has_left_of_the_gap():
    pace, clock = after_steps(1600, 1 / 16)
    limits = []
    for usual_gaps in (0, 3, 4, 7):
        clock.now = usual_gaps / 16
        limits.append(pace.prefill_limit(1))
    assert limits == [299, 299, 199, 16]


def test_many_decodes_do_not_starve_prefills():
    pace, _ = after_steps(1600, 1 / 128)
    assert pace.prefill_limit(100) == 200


@pytest.mark.parametrize(("step", "tower"), [(0.001, 0.005), (0.05, 0.1), (0.1, 0.1), (2, 2)])
@pytest.mark.parametrize("num_decodes", [0, 1])
def test_a_tower_gets_its_turn_after_each_step(step, tower, num_decodes):
    pace, clock = after_steps(10_000, step)
    clock.now += tower * 0.99
    assert not pace.step_is_due(num_decodes)
    clock.now += tower * 0.02
    assert pace.step_is_due(num_decodes)


@pytest.mark.parametrize("has_prefill", [False, True])
def test_one_slow_step_does_not_lengthen_a_streams_next_gap(has_prefill):
    pace, clock = after_steps(10_000, 0.01)
    pace.record_step(20, has_prefill, started_at=-0.04)
    clock.now += 0.052
    assert pace.step_is_due(1)


@pytest.mark.parametrize("has_prefill", [False, True])
def test_a_tower_gets_half_of_the_time_when_steps_become_slow(has_prefill):
    pace, clock = after_steps(10_000, 0.08)
    pace.record_step(20, has_prefill, started_at=-0.3)
    clock.now += 0.29
    assert not pace.step_is_due(1)
