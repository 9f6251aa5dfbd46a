"""Each family, and each feature that touches the device, gives the CPU's tokens on a GPU."""

import math

import pytest
import torch
import transformers
from packaging.version import Version

from bench.checkpoints import quantised_copies
from bench.checkpoints.any_type.checkpoints import build
from bench.harness.inputs import user
from engine import Engine
from engine._ops.quantised_matrix import dequantise, to_int4
from engine._runner.cuda.encoder import StreamEncoder
from tests.engine.asking import greedy, image, logprobs, together
from tests.engine.gpu import ask_about_everything, assert_same
from tests.engine.mtp import Head
from tests.engine.schemes import SCHEMES, twins

pytestmark = pytest.mark.anyio

FEW = {"max_num_seqs": 4, "kv_cache_memory_bytes": "32MiB", "num_speculative_tokens": 0}
FAMILIES = [
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("smolvlm", "llava", "llama4", "gemma4-e2b", "gemma4-experts", "phi3_v", "phi4mm"),
    *("phi4_multimodal", "qwen2_audio", "text_model", "qwen3_5_text", "gemma4_text-dense"),
    "lfm2_vl",
]


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


async def compare(on_gpu, model, text_alone=True, tower_budget=144, **settings):
    async with Engine(model, **settings) as engine:
        expected = await ask_about_everything(engine, text_alone)
    async with on_gpu(model, tower_budget, **FEW | settings) as engine:
        assert_same(await ask_about_everything(engine, text_alone), expected)
        return engine.stats()


@pytest.mark.parametrize("kind", FAMILIES)
async def test_a_family_in_fp32(checkpoint, on_gpu, kind):
    tower_budget = 576 if kind == "llava" else 144
    await compare(on_gpu, checkpoint(kind), not kind.startswith("phi4"), tower_budget)


@pytest.mark.parametrize("kind", FAMILIES)
async def test_a_family_in_bf16_never_blocks_the_scheduler_thread(checkpoint, gpu, on_gpu, kind):
    """This is the default, in which the towers have graphs too."""
    settings = FEW | {"dtype": "auto"}
    async with on_gpu(checkpoint(kind), **settings) as engine:
        outputs = await ask_about_everything(engine, not kind.startswith("phi4"))
        assert (engine.info.dtype, engine.info.kernels) == ("bfloat16", "triton")
    assert all(math.isfinite(value) for output in outputs for value in logprobs(output))
    assert gpu is None or not gpu.brief_waits


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="for its recipes")
@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        # On our layers
        ("mistral3", False),  # its sizes are made into a tensor on the device
        ("gemma3", False),  # an image attends both ways
        ("glm_ocr", False),  # M-RoPE, and the tower reads its sizes in every layer
        ("llava_onevision", False),  # crops are unpadded after the tower
        ("minicpm_ocr", True),  # the tower reads sizes that it has moved to the device
        # On `transformers`' text model
        ("ernie4_5_vl_moe", False),  # experts, and labels for the tokens
        ("granite4_vision", False),  # images are added to deeper layers
    ],
)
async def test_the_general_family(tmp_path, gpu, on_gpu, kind, blocks):
    """Where a tower `blocks`, it must find the device idle, or the fixture reports a violation."""
    await compare(on_gpu, build(tmp_path, kind))
    assert gpu is None or bool(gpu.brief_waits) == blocks


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_quantised_format(checkpoint, tmp_path, on_gpu, scheme):
    model, _ = twins(checkpoint("wide_moe"), tmp_path, scheme)
    await compare(on_gpu, model)


async def test_int4_at_load_equals_the_dequantised_checkpoint(checkpoint, on_gpu, tmp_path):
    model, chat = checkpoint("wide_moe"), "abc " * 10
    tensors = quantised_copies.read(model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = dequantise(to_int4(tensors[name]))
    async with Engine(quantised_copies.write(model, tmp_path / "rounded", tensors)) as engine:
        expected = await engine.generate(chat, greedy(3))
    async with on_gpu(model, quantization="int4", **FEW) as engine:
        assert_same([await engine.generate(chat, greedy(3))], [expected])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_fp8_at_load_with_an_fp8_cache_is_near_fp32(checkpoint, on_gpu, caplog, dtype):
    """In bf16, steps of over 16 tokens use torch's FP8 matmul."""
    model, chat = checkpoint("wide_moe"), "abc " * 10
    async with Engine(model, quantization="fp8") as engine:
        expected = await engine.generate(chat, greedy(1, prompt_logprobs=0))
    async with on_gpu(
        model, quantization="fp8", kv_cache_dtype="fp8", dtype=dtype, **FEW
    ) as engine:
        output = await engine.generate(chat, greedy(1, prompt_logprobs=0))
    pairs = zip(output.prompt_logprobs, expected.prompt_logprobs, strict=True)
    errors = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]
    assert sum(errors) / len(errors) < 0.2 and "is off" not in caplog.text


async def test_the_mtp_head(checkpoint, tmp_path, on_gpu):
    model = Head(checkpoint("qwen3_5")).save(checkpoint("qwen3_5"), tmp_path / "mtp")
    stats = await compare(on_gpu, model, num_speculative_tokens=3)
    assert stats.draft_tokens_total


async def test_embeddings_that_outgrow_the_cache_move_to_the_host(checkpoint, on_gpu, monkeypatch):
    model, most_held = checkpoint("qwen3_vl"), []
    chats = [user(image(n, (256, 256)), image(n + 9, (256, 256)), "Which?") for n in range(3)]
    async with Engine(model) as engine:
        expected = await together(engine, chats, greedy())
    embeddings = StreamEncoder._embeddings

    def spy(encoder, tiles):
        most_held.append(
            sum(each.nbytes for each in encoder._embeddings_on_device()) / encoder.device_bytes
        )
        return embeddings(encoder, tiles)

    async with on_gpu(model, tower_budget=64, encoder_cache_bytes=1, **FEW) as engine:
        monkeypatch.setattr(StreamEncoder, "_embeddings", spy)
        assert_same(await together(engine, chats, greedy()), expected)
    assert max(most_held) == 1


@pytest.mark.parametrize("kind", ["qwen3_vl", "mistral3"])
async def test_an_encoder_by_itself_makes_what_a_whole_model_takes(checkpoint, on_gpu, kind):
    model = checkpoint(kind)
    async with Engine(model) as engine:
        expected = await engine.generate(user(image(1), "What?"), greedy())
    async with on_gpu(model, encode_only=True) as engine:
        part = {"type": "image_embeds", "image_embeds": await engine.encode(image(1))}
    async with on_gpu(model, **FEW) as engine:
        assert_same([await engine.generate(user(part, "What?"), greedy())], [expected])


async def test_a_tower_that_overflows_fp16_still_encodes(checkpoint, tmp_path, on_gpu):
    """As Qwen2.5-VL-3B's does, the last block makes one channel too large for fp16."""
    source = checkpoint("qwen2_5_vl")
    tensors = quantised_copies.read(source)
    for part in ("weight", "bias"):
        [name] = [n for n in tensors if n.endswith(f"visual.blocks.2.mlp.down_proj.{part}")]
        tensors[name][0] = tensors[name][0] * 4000 if part == "weight" else 60000
    model = quantised_copies.write(source, tmp_path / "loud", tensors)
    async with Engine(model) as engine:
        expected = (await engine.encode(image(1))).embeddings
    async with on_gpu(model, dtype="float16", **FEW) as engine:
        actual = (await engine.encode(image(1))).embeddings
    torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0.05)
