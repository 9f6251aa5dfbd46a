import pytest

from bench import tiny
from engine import Engine
from engine._ops.reference import Ops
from tests.engine.asking import assert_matches, greedy, together
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0, "rope_type": "llama3"}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 512}
CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "é" * 30, "A long one. " * 30)]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | SCALED}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
        ("qwen3", {"head_dim": 20}),
    ],
)
async def test_each_style_of_block_matches_transformers(tmp_path, model_type, changes):
    folder = tiny.text_model(tmp_path, model_type, **changes)
    async with Engine(folder, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, CHATS, greedy(12))
    for chat, output in zip(CHATS, outputs, strict=True):
        assert_matches(output, oracle(folder).greedy(chat, 12))


async def test_the_torch_ops_serve_too(tiny_llm, monkeypatch):
    monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: Ops())
    async with Engine(tiny_llm, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, CHATS, greedy(12))
    for chat, output in zip(CHATS, outputs, strict=True):
        assert_matches(output, oracle(tiny_llm).greedy(chat, 12))
