import weakref
from types import SimpleNamespace

import pytest
import torch

from engine import InvalidRequestError
from engine._models.step import Tile
from engine._models.towers.slices import pause
from engine._ops.device import DeviceOps
from engine._runner.cuda.encoder import StreamEncoder
from engine._runner.cuda.streams import CudaStream
from engine._runner.encoder import EncoderQueue


class Tower:
    """Takes two slices, and fails on a negative tile."""

    def __init__(self):
        self.events = []

    def stays_on_host(self, name, tensor):
        return False

    def prepare(self, tiles, dtype):
        return [torch.cat([tile["x"] for tile in tiles])]

    def encode(self, values):
        try:
            self.events.append("start")
            pause(5e12)
            if values.min() < 0:
                raise MemoryError
            self.events.append("end")
            return values
        finally:
            self.events.append("unwound")


def queue(tower, on_stream, *values):
    model = SimpleNamespace(
        family=SimpleNamespace(encoder=tower), adapter_store=None, largest_embedding=100
    )
    encoder = (
        StreamEncoder(model, DeviceOps()) if on_stream else EncoderQueue(model, DeviceOps(), 0)
    )
    encoder.device_bytes = 8
    submit(encoder, *values)
    return encoder


def submit(encoder, *values):
    encoder.submit([Tile({"x": torch.tensor([[float(n)]])}, 1, mm_hash=str(n)) for n in values])


def finish(encoder):
    results = {}
    while encoder.pending():
        results |= encoder.poll()
    return results


def test_a_poll_runs_one_slice():
    encoder = queue(tower := Tower(), False, 7)
    assert (encoder.poll(), encoder.pending(), tower.events) == ({}, ["7"], ["start"])
    assert (encoder.poll()["7"].item(), encoder.pending()) == (7, [])


@pytest.mark.parametrize("on_stream", [False, True])
def test_a_cancel_unwinds_the_tower_and_keeps_the_other_tiles(on_stream):
    encoder = queue(tower := Tower(), on_stream, 7, 8)
    encoder.poll()
    encoder.cancel("7")
    assert (tower.events, encoder.pending()) == (["start", "unwound"], ["8"])
    assert [*finish(encoder)] == ["8"]


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize(("bad", "error"), [(-2, MemoryError), (101, InvalidRequestError)])
def test_a_batch_that_fails_blames_only_the_tile_at_fault(on_stream, bad, error):
    results = finish(queue(Tower(), on_stream, 1, bad, 3))
    assert isinstance(results.pop(str(bad)), error)
    assert {key: value[:].item() for key, value in results.items()} == {"1": 1, "3": 3}


def test_a_stream_is_given_two_slices_at_most_and_its_results_only_once_they_are_written(
    monkeypatch,
):
    events = []

    def record_event(stream):
        events.append(made := SimpleNamespace(passed=False))
        made.query = lambda: made.passed
        return made

    monkeypatch.setattr(CudaStream, "record_event", record_event)
    encoder = queue(Tower(), True, 7)
    assert [encoder.poll() for _ in range(3)] == [{}, {}, None]
    events[0].passed = True
    assert encoder.poll() is None
    events[1].passed = True
    assert encoder.poll()["7"][:].item() == 7


def test_a_towers_error_keeps_none_of_its_memory():
    tower, inputs = Tower(), []
    tower.prepare = lambda *_: [inputs.append(weakref.ref(made := -torch.ones(1, 1))) or made]
    assert isinstance((results := finish(queue(tower, True, 1)))["1"], MemoryError)
    assert (list(results), inputs[0]()) == (["1"], None)


def test_embeddings_past_the_budget_leave_the_device_least_recently_read_first():
    encoder = queue(Tower(), True, 1, 2, 3, 4)
    held = finish(encoder)
    del held["4"]
    assert held["1"][:].item() == 1
    submit(encoder, 5)
    held |= finish(encoder)
    assert {key for key, each in held.items() if not each.on_device} == {"2"}
    assert held["2"][:].item() == 2
