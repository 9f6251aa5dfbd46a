"""Builds text checkpoints with the layer sizes of published models, for timing on a CPU."""

from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints import tiny


def text_model(folder: Path, model_type: str, **config_fields: Any) -> Path:
    """Write a bf16 model with `transformers`' own random initialisation, and a byte tokenizer.

    Any size that `config_fields` leaves out is that of a tiny model.
    """
    tokenizer = tiny.byte_tokenizer(["<|end|>"], eos_token="<|end|>")
    fields = tiny.text_config(tokenizer, **config_fields)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
