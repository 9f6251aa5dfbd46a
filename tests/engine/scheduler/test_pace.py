import pytest

from engine._scheduler.pace import Pace


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def after_a_step(tokens, seconds):
    clock = Clock()
    pace = Pace(clock)
    clock.now += seconds
    pace.record_step(tokens, started_at=0)
    return pace, clock


def test_prompts_get_less_of_a_step_beside_streams_and_more_on_a_fast_machine():
    slow, fast = after_a_step(100, 0.125)[0], after_a_step(1000, 0.125)[0]
    assert (slow.prefill_limit(True), slow.prefill_limit(False)) == (32, 80)
    assert fast.prefill_limit(True) == 320
    assert after_a_step(16, 100)[0].prefill_limit(True) == 16
    eager = Pace(min_prefill_alone=80)
    assert (eager.prefill_limit(True), eager.prefill_limit(False)) == (16, 80)


@pytest.mark.parametrize(("step", "tower"), [(0.001, 0.006), (0.05, 0.1), (0.1, 0.1), (2, 2)])
def test_a_tower_gets_its_turn_after_each_step(step, tower):
    pace, clock = after_a_step(1, step)
    clock.now += tower * 0.99
    assert not pace.step_is_due()
    clock.now += tower * 0.02
    assert pace.step_is_due()
