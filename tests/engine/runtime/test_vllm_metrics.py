"""With `vllm_metrics`, the engine has the series that vLLM's dashboards and gateways query."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bench.checkpoints import quantised_copies
from engine import Engine, InvalidRequestError, SamplingParams
from engine._runner.cpu import CpuRunner
from tests.engine.asking import Gate, greedy

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


def samples(engine, name):
    families = text_string_to_metric_families(engine.metrics())
    return [each for family in families for each in family.samples if each.name == f"vllm:{name}"]


def value(engine, name, **labels):
    labels |= {"engine": "0", "model_name": "tiny"}
    [found] = [each.value for each in samples(engine, name) if each.labels == labels]
    return found


def bounds(engine, name):
    return " ".join(each.labels["le"] for each in samples(engine, f"{name}_bucket"))


async def test_histograms_and_counters_agree_with_the_replies(tiny_llm):
    engine = Engine(tiny_llm, served_model_name="tiny", vllm_metrics=True, max_model_len=600)
    assert value(engine, "num_requests_running") == 0  # A gateway asks while the model loads.
    async with engine:
        async with engine.streams("Hi " * 40, greedy(5), n=2) as streams:
            outputs = [await stream.read_all() for stream in streams]
        finished = engine.stats()
        step_tokens = value(engine, "iteration_tokens_total_sum")
        expected = {
            "prompt_tokens_total": sum(output.usage.prompt_tokens for output in outputs),
            "prefix_cache_hits_total": sum(output.usage.cached_tokens for output in outputs),
            "generation_tokens_total": 10,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 8,
        }
        assert {name: value(engine, name) for name in expected} == expected

        # None of these finishes a reply, so none shows in the histograms of requests.
        await engine.tokenize("Hi")
        with pytest.raises(InvalidRequestError):
            await engine.generate("Hi", SamplingParams(max_tokens=999))
        async with engine.stream("Hi", greedy(500)):
            pass

    assert step_tokens == finished.prompt_tokens_total - finished.cached_tokens_total + 10
    timings = [output.timing for output in outputs]
    expected = {
        "e2e_request_latency_seconds_count": 2,
        "e2e_request_latency_seconds_sum": sum(timing.total for timing in timings),
        "request_queue_time_seconds_sum": sum(timing.queue for timing in timings),
        "request_prefill_time_seconds_sum": sum(timing.prefill for timing in timings),
        "request_decode_time_seconds_sum": sum(timing.decode for timing in timings),
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": finished.prompt_tokens_total,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_n_sum": 2,
        "request_params_max_tokens_sum": 10,
    }
    assert {name: value(engine, name) for name in expected} == pytest.approx(expected)
    ended = samples(engine, "request_success_total")
    by_reason = {each.labels["finished_reason"]: each.value for each in ended}
    assert by_reason == {"stop": 0, "length": 2, "repetition": 0, "abort": 1, "error": 0}
    assert value(engine, "request_generation_tokens_bucket", le="2.0") == 0
    assert value(engine, "request_generation_tokens_bucket", le="5.0") == 2
    assert bounds(engine, "request_prompt_tokens").endswith(" 50.0 100.0 200.0 500.0 +Inf")
    assert bounds(engine, "e2e_request_latency_seconds").startswith("0.3 0.5 0.8 1.0 1.5 ")
    assert not samples(engine, "lora_requests_info")


async def test_the_lora_gauge_names_the_running_and_the_waiting_adapters(
    tiny_llm, tmp_path, monkeypatch
):
    quantised_copies.adapter(quantised_copies.read(tiny_llm), tmp_path / "lora", 4, 1)
    adapters = dict.fromkeys(["sql", "chess", "idle"], str(tmp_path / "lora"))
    async with Engine(tiny_llm, lora_modules=adapters, vllm_metrics=True, max_num_seqs=1) as engine:
        gate = Gate(monkeypatch, CpuRunner, "execute")
        before = time.time()
        async with engine.stream("Hi", greedy(), adapter="sql"):
            await gate.reached()
            async with engine.stream("Hi", greedy(), adapter="chess"):
                [busy] = samples(engine, "lora_requests_info")
                gate.open()
        [idle] = samples(engine, "lora_requests_info")
    assert busy.labels == {
        "max_lora": "3",
        "running_lora_adapters": "sql",
        "waiting_lora_adapters": "chess",
    }
    assert idle.labels["running_lora_adapters"] == idle.labels["waiting_lora_adapters"] == ""
    assert before <= busy.value <= idle.value <= time.time()
