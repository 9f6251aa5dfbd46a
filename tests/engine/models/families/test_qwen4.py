"""Qwen4 against `transformers`. The indexers' budget is 16 tokens, which every prompt passes."""

import json
import random
import struct
from functools import partial

import psutil
import pytest
import torch
import transformers
from safetensors.torch import save

import media
from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from engine import Engine, StartupError
from engine._drafting.drafter import as_text
from engine._outputs.replies import ReplyFactory
from tests.engine.asking import assert_matches, greedy, image, lined_up, together
from tests.engine.oracle import oracle
from tests.engine.schemes import SCHEMES
from tests.engine.trained import with_adapter
from tests.media.samples import make_video

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not hasattr(transformers, "Qwen4Config"), reason="it lacks Qwen4"),
]

LONG = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=300))
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
CHATS = [user(image(1), "and", image(2, (70, 200)), "Which?"), user(LONG), user("Hi")]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(autouse=True)
def earliest_group_wins_ties(monkeypatch):
    """Four heads often give a score of 0, and `topk` breaks such ties in no fixed order."""
    module = transformers.models.qwen4_exp.modeling_qwen4_exp
    stable = partial(module.select_topk_indices, deterministic=True)
    monkeypatch.setattr(module, "select_topk_indices", stable)


def assert_all_match(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert_matches(output, wanted)


@pytest.mark.parametrize("kind", ["qwen4", "qwen4_moe", "qwen4_exp"])
async def test_images_and_video_whole_from_the_caches_and_in_chunks(checkpoint, kind):
    model, data = checkpoint(kind), make_video(20, size=(160, 96))
    expected = [oracle(model).greedy(chat, 8) for chat in CHATS]
    header = media.probe_video(data)
    indices = media.sample_indices(header, num_frames=5)
    given = {"videos": [media.decode_video(data, header, indices).frames]}
    given["video_metadata"] = [{"total_num_frames": 20, "fps": 10, "frames_indices": indices}]
    chats = [*CHATS, user({"type": "video", "video": data}, "What?")]
    expected.append(oracle(model).greedy(chats[-1], 8, **given, do_sample_frames=False))

    options = {"media_io_kwargs": {"num_frames": 5}}
    async with Engine(model) as engine:
        assert_all_match(await together(engine, chats, greedy(), **options), expected)
        again = await together(engine, chats, greedy(), **options)
    assert_all_match(again, expected)
    assert again[1].usage.cached_tokens > 280
    async with Engine(model, max_num_batched_tokens=13) as engine:
        assert_all_match(await together(engine, chats, greedy(), **options), expected)


async def test_preemption_and_drafts_change_no_token(checkpoint, monkeypatch):
    monkeypatch.setattr(ReplyFactory, "_prediction", lambda self: self.params.prediction or "")
    model = checkpoint("qwen4_exp")
    chats = [user(LONG[start : start + 20]) for start in (0, 20, 40)]
    expected = [oracle(model).greedy(chat, 40) for chat in chats]
    params = []
    for _, tokens, _ in expected:  # Every seventh draft token is wrong.
        draft = [token if index % 7 else 5 for index, token in enumerate(tokens, 1)]
        params.append(greedy(40, prediction=as_text(draft)))
    async with Engine(model, kv_cache_memory_bytes=250_000) as engine:
        assert_all_match(await lined_up(engine, chats, params), expected)
        assert engine.stats().preemptions_total
    monkeypatch.setattr("engine._runner.cpu._FIXED_ROWS_WITH_EXPERTS", 32)  # Drafts become long.
    async with Engine(model) as engine:
        assert_all_match(await lined_up(engine, chats, params), expected)
        stats = engine.stats()
    assert stats.drafts_total < stats.accepted_tokens_total < stats.draft_tokens_total


async def test_the_simulated_gpu(checkpoint, on_gpu, tmp_path):
    model = checkpoint("qwen4_exp")
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": "8MiB"}
    chats = [CHATS[0], user(LONG[:100]), CHATS[2]]
    expected = [oracle(model).greedy(chat, 3) for chat in chats[:2]]
    expected.append(with_adapter(model, tmp_path).greedy(chats[2], 3))
    async with on_gpu(model, lora_modules={"a": tmp_path}, **settings) as engine:
        outputs = await lined_up(engine, chats, greedy(3), [{}, {}, {"adapter": "a"}])
        assert engine._inputs._model.adapter_store._slots is None  # Only graphs need them.
    assert_all_match(outputs, expected)


async def test_fp8_weights_and_an_fp8_table_with_an_adapter_on_two_ranks(checkpoint, tmp_path):
    model = checkpoint("qwen4_exp_text")
    stored, plain = quantised_copies.quantise(quantised_copies.read(model), SCHEMES["fp8"])
    for name in [name for name in stored if ".shard_" in name]:
        stored[name] = (stored[name] * 4).to(torch.float8_e4m3fn)
        plain[name] = stored[name].float() / 4
    stored[f"{TABLE}.weight_scale"] = torch.tensor([0.25])
    served = quantised_copies.write(
        model, tmp_path / "fp8", stored, quantization_config=SCHEMES["fp8"]
    )
    merged = quantised_copies.adapter(plain, tmp_path / "a", 4, 1)
    reference = oracle(quantised_copies.write(model, tmp_path / "merged", merged))
    chats = [[{"role": "user", "content": text}] for text in (LONG, "Hi")]
    async with Engine(served, tensor_parallel_size=2, lora_modules={"a": tmp_path / "a"}) as engine:
        outputs = await together(engine, chats, greedy(), adapter="a")
    assert_all_match(outputs, [reference.greedy(chat, 8) for chat in chats])


async def test_the_table_stays_in_its_file(checkpoint):
    model = checkpoint("qwen4_exp_text")
    async with Engine(model) as engine:
        shards = engine._inputs._model.decoder._layers._layers[1]._table._shards
        mapped = [
            range(*(int(address, 16) for address in mapping.addr.split("-")))
            for mapping in psutil.Process().memory_maps(grouped=False)
            if mapping.path.startswith(str(model))
        ]
        assert len(shards) == 4
        for shard in shards:
            assert any(shard.ctypes.data in addresses for addresses in mapped)


def write_with_empty_rows(path, tensors, name, num_bytes):
    """Write a sparse file, which has the tensors and then one more shard of about that size."""
    stored = save(tensors)
    [length] = struct.unpack_from("<Q", stored)
    header, data = json.loads(stored[8 : 8 + length]), stored[8 + length :]
    width = tensors[f"{TABLE}.shard_0.weight"].shape[1]
    shape = [num_bytes // width, width]
    end = len(data) + shape[0] * width
    header[name] = {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [len(data), end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + data)
        file.truncate(8 + len(text) + end)


async def test_nvidias_layout_with_a_file_that_is_larger_than_the_memory(checkpoint, tmp_path):
    """It has an MTP head in FP8 blocks, and an FP8 table in one file of 50 GiB."""
    model = checkpoint("qwen4_exp_text")
    stored, plain = quantised_copies.read(model), quantised_copies.read(model)
    for name in [name for name in stored if ".shard_" in name]:
        stored[name] = stored[name].to(torch.float8_e4m3fn)
        plain[name] = stored[name].float()
    stored[f"{TABLE}.weight_scale"] = torch.ones(1)
    stored["mtp.layers.0.mlp.experts.0.up_proj.weight_scale_inv"] = torch.ones(1, 1)
    layers = {
        TABLE: {"quant_algo": "FP8"},
        "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128},
    }
    scheme = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    served = quantised_copies.write(
        model, tmp_path / "fp8", {}, quantization_config=scheme | {"quantized_layers": layers}
    )
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    path = served / "model.safetensors"
    write_with_empty_rows(path, stored, f"{TABLE}.shard_4.weight", memory + 2**30)
    chat = [{"role": "user", "content": "Hello"}]
    try:
        async with Engine(served) as engine:
            output = await engine.generate(chat, greedy())
    finally:
        path.unlink()
    reference = oracle(quantised_copies.write(model, tmp_path / "plain", plain))
    assert_matches(output, reference.greedy(chat, 8))


@pytest.mark.parametrize(
    ("changes", "config", "words"),
    [
        ({}, {"indexer_compress_ratio": 3, "indexer_budget": 12}, "indexer_compress_ratio of 3"),
        ({"shard_3.weight": None}, {}, "rows, and its heads need"),
        ({"weight_scale": torch.ones(9, 1)}, {}, "in FP8 with one weight_scale"),
    ],
)
async def test_what_would_be_misread_is_refused(checkpoint, tmp_path, changes, config, words):
    model = checkpoint("qwen4_exp_text")
    tensors = quantised_copies.read(model)
    tensors |= {f"{TABLE}.{name}": tensor for name, tensor in changes.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(StartupError, match=words):
        async with Engine(quantised_copies.write(model, tmp_path / "m", tensors, **config)):
            pass


async def test_an_fp8_kv_cache_is_refused(checkpoint, on_gpu):
    with pytest.raises(StartupError, match="indexed attention has no FP8 cache"):
        async with on_gpu(checkpoint("qwen4_exp_text"), dtype="bfloat16", kv_cache_dtype="fp8"):
            pass
