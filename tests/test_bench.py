"""Tests of the benchmarks' own logic. Their figures are not judged here."""

import json
import os
import re
import subprocess
import sys
import time
from itertools import islice
from xml.etree import ElementTree

import pytest

from bench.harness import chart
from bench.harness.cards import CARDS
from bench.harness.inputs import user
from bench.harness.page_scores import count_numbers, score
from bench.harness.report import row, table
from bench.harness.time_limits import Parts
from bench.harness.workloads import fresh_seeds
from bench.suites.gpu import gpu_parity
from bench.suites.speed.comparison import peer_rows
from bench.suites.speed.contests import CONTESTS, parse_peer
from engine import Engine
from tests import forked
from tests.engine.asking import greedy, image
from tests.engine.gpu import HAS_GPU
from tests.engine.oracle import Oracle


def test_the_gpu_benchmark_runs_shrunk(tmp_path):
    command = [sys.executable, "-m", "bench", "gpu", "--shrunk", "--output", tmp_path]
    variables = os.environ | {"FOVEAL_DTYPE": "auto"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    failures = tmp_path / "failures.txt"
    assert done.returncode == 0, (done.stderr, failures.exists() and failures.read_text())
    figures = {
        figure["name"]: figure for figure in json.loads((tmp_path / "figures.json").read_text())
    }
    assert figures["mean error of a log-probability"]["value"] < 0.05
    assert figures["Qwen3.5-9B: mean error of a log-probability"]["value"] < 0.05
    assert {"experts", "delta", "quantised_linear"} < {name.split(",")[0] for name in figures}
    assert 0 < figures["attention: relative error"]["value"] < 0.02
    assert {"256 streams, tokens/s", "a stream's longest gap beside it, ms"} < figures.keys()
    assert figures["attention, one 32k context among 63 short ones: relative error"]["value"] < 0.02
    assert all(name in done.stdout for name in figures)
    assert "an image" in (tmp_path / "profile.txt").read_text()


def simulated(*arguments, program=("-m", "bench"), **variables):
    pytest.importorskip("triton")
    if HAS_GPU:
        pytest.skip("the simulator needs a machine that has no GPU")
    command = [sys.executable, *program, "gpu", "--simulate", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_the_8b_model_gets_its_kv_cache_floor_on_a_simulated_24_gb_card():
    done = simulated("rtx4090", FOVEAL_DTYPE="auto")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"^KV cache: (\d+) tokens$", done.stdout, re.MULTILINE)[1]) >= 16384
    peak = re.search(r"simulated: peak of the GPU's memory, MiB +(\d+)", done.stdout)
    assert 16700 < int(peak[1]) <= 0.9 * CARDS["rtx4090"].memory_mib


FEW_SIZES = {"FOVEAL_MAX_NUM_BATCHED_TOKENS": "64", "FOVEAL_MAX_NUM_SEQS": "2"}


def test_a_checkpoint_gives_the_cpus_tokens_on_a_simulated_card(checkpoint):
    done = simulated("l4", "--model", checkpoint("mistral3"), FOVEAL_DTYPE="float32", **FEW_SIZES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"the tokens are the CPU's +1 ", done.stdout)


def test_a_violation_on_the_simulated_card_is_printed_and_fails_the_command(tiny_vlm):
    plant = "import engine._runner.cuda.steps as steps; steps._NUM_STAGING_SLOTS = 1"
    program = ("-c", f"{plant}; from bench.__main__ import main; main()")
    done = simulated("a100", "--model", tiny_vlm, program=program, **FEW_SIZES)
    assert done.returncode == 1 and "Simulated violation: pinned memory" in done.stdout


def test_the_gpu_benchmark_goes_on_after_a_part_that_raises_dies_or_hangs(tmp_path):
    forked.prepare()
    parts = Parts(tmp_path, 600, preload="os")
    parts.run_isolated("raises", 60, int, "x")
    parts.run_isolated("dies", 60, os._exit, 1)
    parts.run_isolated("hangs", 0.1, time.sleep, 600)
    assert [(figure.name, figure.met) for figure in parts.rows] == [
        (f"{name}: failed", False) for name in ("raises", "dies", "hangs")
    ]
    causes = ("ValueError", "died", "out of time")
    assert all(cause in (tmp_path / "failures.txt").read_text() for cause in causes)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_gpu_benchmarks_parity_check_can_fail(checkpoint):
    folder, chat = checkpoint("qwen3_vl"), user(image(0))
    async with Engine(folder) as engine:
        output = await engine.generate(chat, greedy())
    model = Oracle(folder).model
    assert gpu_parity.mean_logprob_error(folder, model, chat, output) < 1e-3
    model.model.visual.merger.linear_fc2.weight.data *= -1
    assert gpu_parity.mean_logprob_error(folder, model, chat, output) > 0.1


def test_no_round_repeats_the_inputs_of_another():
    seeds = list(islice(fresh_seeds(), 2000))
    assert len(set(seeds)) == 2000
    assert seeds != list(islice(fresh_seeds(), 2000))


def test_a_conversion_is_scored_by_its_words_and_numbers_and_not_by_its_markup():
    markdown = "<!-- page 1 -->\n## Fees\n\n| a\\_b | [1,250.75](http://x) |\n|---|---|"
    assert score("Fe\ufffees a_b 1,250.75", markdown).is_right
    wrong = score("Fees 1,250.75 and 12", "Fees 1,280.75")
    assert not wrong.is_right
    assert (count_numbers(wrong.lost), list(wrong.invented)) == (2, ["1,280.75"])


def test_a_missed_target_is_shown():
    lines = table([row("a", [1, 2, 9], at_least=3), row("b", 1, at_most=3)]).splitlines()
    assert [line.split()[-1] for line in lines[1:]] == ["MISSED", "met"]


def test_a_peers_name_says_which_contest_it_enters():
    assert parse_peer("1.6B llama.cpp Q4_K_M=run --x=1") == (
        "llama.cpp Q4_K_M",
        "run --x=1",
        "1.6B",
        4,
    )
    assert parse_peer("other=http://127.0.0.1:9")[2:] == ("256M", 16)


def test_each_figure_is_compared_with_the_peer_that_is_best_at_it():
    figures = {
        "solo, tokens/s": {"Foveal": [150], "f16": [100], "bf16": [50]},
        "new image: first token, s": {"Foveal": [1], "f16": [9], "bf16": [1.5]},
    }
    rows = peer_rows(CONTESTS[0], figures)
    found = [(each.name.split()[-1], each.value, each.met) for each in rows]
    assert found == [("f16", 1.5, True), ("bf16", 1.5, False)]


def test_the_chart_draws_medians_to_scale():
    drawn = chart.svg({"1.6B solo, tokens/s": {"Foveal": [1, 100, 900], "a <peer>": [50]}})
    _, ours, theirs = ElementTree.fromstring(drawn).findall("{*}rect")
    assert int(ours.get("width")) == 2 * int(theirs.get("width"))
