from types import SimpleNamespace

import pytest
import torch

from engine._models.step import Tile
from engine._models.towers.slices import pause
from engine._runner.encoder import EncoderQueue


class Tower:
    """Takes two slices, and fails on a negative tile."""

    def __init__(self):
        self.events = []

    def encode(self, tiles):
        values = torch.cat([tile["x"] for tile in tiles])
        try:
            self.events.append("start")
            pause()
            if values.min() < 0:
                raise MemoryError
            self.events.append("end")
            return values
        finally:
            self.events.append("unwound")


def queue(tower, sliced, *values):
    model = SimpleNamespace(family=tower, largest_embedding=100)
    encoder = EncoderQueue(model, torch.as_tensor, 0, sliced)
    encoder.submit([Tile({"x": torch.tensor([[value]])}, 1, key=str(value)) for value in values])
    return encoder


def test_a_poll_runs_one_slice():
    encoder = queue(tower := Tower(), True, 7)
    assert (encoder.poll(), encoder.pending(), tower.events) == ({}, ["7"], ["start"])
    assert (encoder.poll()["7"].item(), encoder.pending()) == (7, [])


def test_a_cancel_unwinds_the_tower_and_keeps_the_other_tiles():
    encoder = queue(tower := Tower(), True, 7, 8)
    encoder.poll()
    encoder.cancel("7")
    assert (tower.events, encoder.pending()) == (["start", "unwound"], ["8"])
    assert [*encoder.poll(), *encoder.poll()] == ["8"]


@pytest.mark.parametrize("sliced", [False, True])
def test_a_batch_that_fails_blames_only_the_tile_at_fault(sliced):
    encoder, results = queue(Tower(), sliced, 1, -2, 3), {}
    while encoder.pending():
        results |= encoder.poll()
    assert isinstance(results.pop("-2"), MemoryError)
    assert {key: value.item() for key, value in results.items()} == {"1": 1, "3": 3}
