"""Machines that would compute different things find that out before they connect."""

import re
from pathlib import Path

import pytest
import torch

import engine
from bench.checkpoints import quantised_copies
from engine import Settings, StartupError
from engine._models.loader import load_model, read_config
from engine._ops.device import DeviceOps
from engine._runner.ranks.agreement import SHARED_SETTINGS, check_agreement, describe
from tests.engine.schemes import twins

TWO_MACHINES = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}


def description(folder, rank, **changes):
    settings = Settings.resolve(model=folder, node_rank=rank, **TWO_MACHINES | changes)
    model = load_model(settings, read_config(settings), DeviceOps(), lambda: None)
    return describe(settings, rank, model, lambda: None)


def test_the_same_weights_in_other_files_agree(tiny_llm, tmp_path):
    one_file = quantised_copies.write(
        tiny_llm, tmp_path / "m", quantised_copies.read(tiny_llm), transformers_version="9"
    )
    check_agreement([description(tiny_llm, 0), description(one_file, 1, threads=1)])


@pytest.mark.parametrize(
    "part", ["lm_head.weight", "layers.1.mlp.up_proj.weight", "up_proj.weight_scale_inv"]
)
def test_one_changed_value_anywhere_is_found(checkpoint, tmp_path, part):
    model, _ = twins(checkpoint("wide_moe"), tmp_path, "fp8")
    tensors = quantised_copies.read(model)
    changed = tensors[next(name for name in sorted(tensors) if name.endswith(part))]
    changed.view(torch.uint8)[-1, -1] ^= 1
    other = quantised_copies.write(model, tmp_path / "other", tensors)
    with pytest.raises(StartupError, match=r"^model: ranks 0 and 1 have different weights"):
        check_agreement([description(model, 0), description(other, 1)])


def test_another_config_is_found(tiny_llm, tmp_path):
    other = quantised_copies.write(
        tiny_llm, tmp_path / "m", quantised_copies.read(tiny_llm), rms_norm_eps=0.1
    )
    with pytest.raises(StartupError, match="different configuration files"):
        check_agreement([description(tiny_llm, 0), description(other, 1)])


def test_a_setting_is_named_with_both_values(tiny_llm):
    other = description(tiny_llm, 1, num_speculative_tokens=0)
    with pytest.raises(StartupError, match=r"^num_speculative_tokens: it is 15 on rank 0 and 0 on"):
        check_agreement([description(tiny_llm, 0), other])


def test_each_setting_that_a_rank_reads_is_shared_or_is_known_to_be_its_own():
    compared_by_effect = {"model", "revision", "download_dir", "device", "dtype", "lora_modules"}
    least_of_all_ranks = {"kv_cache_memory_bytes", "gpu_memory_utilization", "engines_per_device"}
    least_of_all_ranks |= {"encoder_cache_bytes", "encoder_cache_items"}  # by the memory they leave
    only_rank_0_uses = {"chat_template", "generation_config", "override_generation_config"}
    own = {"node_rank", "master_addr", "master_port", "threads", "stall_timeout"}
    root = Path(engine.__file__).parent
    sources = [
        path
        for package in ("_runner", "_models", "_ops")
        for path in (root / package).rglob("*.py")
    ]
    read = {name for path in sources for name in re.findall(r"settings\.(\w+)", path.read_text())}
    known = {*SHARED_SETTINGS, *compared_by_effect, *least_of_all_ranks, *only_rank_0_uses, *own}
    assert read & set(Settings.__struct_fields__) == known
