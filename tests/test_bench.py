"""The benchmarks' own logic. Their figures are not judged here."""

from itertools import islice
from xml.etree import ElementTree

import pytest

from bench import chart, gpu
from bench.report import row, table
from bench.workloads import fresh_seeds
from tests.engine.oracle import Oracle


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_gpu_benchmark_runs_and_its_parity_check_can_fail(checkpoint, monkeypatch):
    monkeypatch.setattr(gpu, "_STEPS", 2)
    monkeypatch.setattr(gpu.baseline, "bandwidth", lambda device: 1e9)
    folder = checkpoint("qwen3_vl")
    model = Oracle(folder).model
    assert (await gpu.measure(folder, model, 1))[0].value < 1e-3
    model.model.visual.merger.linear_fc2.weight.data *= -1
    assert not (await gpu.measure(folder, model, 1))[0].met


def test_no_round_repeats_the_inputs_of_another():
    seeds = list(islice(fresh_seeds(), 2000))
    assert len(set(seeds)) == 2000
    assert seeds != list(islice(fresh_seeds(), 2000))


def test_a_missed_target_is_shown():
    lines = table([row("a", [1, 2, 9], at_least=3), row("b", 1, at_most=3)]).splitlines()
    assert [line.split()[-1] for line in lines[1:]] == ["MISSED", "met"]


def test_the_chart_draws_medians_to_scale():
    drawn = chart.svg({"solo, tokens/s": {"Foveal": [1, 100, 900], "a <peer>": [50]}})
    _, ours, theirs = ElementTree.fromstring(drawn).findall("{*}rect")
    assert int(ours.get("width")) == 2 * int(theirs.get("width"))
