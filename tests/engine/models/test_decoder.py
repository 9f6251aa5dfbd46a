import pytest

from bench.checkpoints import tiny
from engine import Engine
from engine._ops.device import DeviceOps
from tests.engine.asking import assert_matches, greedy, together
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0, "rope_type": "llama3"}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 512}
WINDOW = {"sliding_window": 21}
GEMMA = WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 0.5}
TEMPERED = {"rope_type": "yarn", "factor": 64.0, "llama_4_scaling_beta": 0.3, "rope_theta": 1e4}
TEMPERED |= {"original_max_position_embeddings": 64}
# One of the chats stays short, one outgrows the short context in its reply, and one starts long.
LONG = {"rope_type": "longrope", "short_factor": [1.1] * 3, "long_factor": [2.0, 3.0, 9.0]}
LONG |= {"rope_theta": 100.0, "partial_rotary_factor": 0.5}
CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "é" * 30, "A long one. " * 30)]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | SCALED}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
        ("qwen3", {"head_dim": 20, "use_sliding_window": True, "max_window_layers": 1} | WINDOW),
        ("mistral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}} | WINDOW),
        ("ministral3", {"head_dim": 12, "rope_parameters": TEMPERED}),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
        ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 84} | WINDOW),
        ("glm4", {"head_dim": 16}),
        ("granite", GRANITE | {"attention_multiplier": 0.5, "rms_norm_eps": 0.1}),
        ("ernie4_5", {"head_dim": 16}),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_each_style_of_block_matches_transformers(tmp_path, model_type, changes):
    folder = tiny.text_model(tmp_path, model_type, **changes)
    async with Engine(folder, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, CHATS * 2, greedy(12))
    for chat, output in zip(CHATS * 2, outputs, strict=True):
        assert_matches(output, oracle(folder).greedy(chat, 12))


async def test_the_torch_ops_serve_too(tiny_llm, monkeypatch):
    monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: DeviceOps())
    async with Engine(tiny_llm, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, CHATS, greedy(12))
    for chat, output in zip(CHATS, outputs, strict=True):
        assert_matches(output, oracle(tiny_llm).greedy(chat, 12))
