import anyio
import pytest

from engine._runtime import wakeups
from engine._runtime.wakeups import Wakeups

pytestmark = pytest.mark.anyio


def events(count):
    return [anyio.Event() for _ in range(count)]


@pytest.mark.parametrize(("readers", "rests"), [(16, []), (17, [0.0051]), (5000, [0.04])])
async def test_tokens_wait_only_after_many_were_sent_and_never_long(monkeypatch, readers, rests):
    asked, over = [], anyio.Event()

    async def sleep_until(deadline):
        asked.append(deadline)
        await over.wait()

    monkeypatch.setattr(wakeups.anyio, "sleep_until", sleep_until)
    monkeypatch.setattr(wakeups.anyio, "current_time", lambda: 0)
    async with anyio.create_task_group() as tasks:
        waker, crowd, (later, urgent) = Wakeups(tasks), events(readers), events(2)
        waker.soon(crowd)
        waker.soon([later])
        waker.now(urgent)
        await urgent.wait()
        assert all(reader.is_set() for reader in crowd)
        assert later.is_set() == (not rests)
        over.set()
        await later.wait()
    assert asked == pytest.approx(rests)
