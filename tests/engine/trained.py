"""Folders as trainers leave them, written by `transformers` and PEFT themselves."""

import json
import shutil

import peft
import torch

from tests.engine.oracle import Oracle

SMALL = {"kv_cache_memory_bytes": "8MiB"}
HELLO = [{"role": "user", "content": [{"type": "text", "text": "Name the shop."}]}]
PLAIN_HELLO = [{"role": "user", "content": "Name the shop."}]


def copy_of(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def update_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def with_adapter(model, folder, target_modules="all-linear", seed=0, **options):
    """Save a LoRA with random weights. Return an oracle that answers through PEFT's layers."""
    reference = Oracle(model)
    options = {"r": 2, "lora_alpha": 1, "init_lora_weights": False} | options
    config = peft.LoraConfig(target_modules=target_modules, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        reference.model = peft.get_peft_model(reference.model, config).eval()
    reference.model.save_pretrained(folder)
    return reference
