"""Builds checkpoints with the sizes of published models and random weights, for timing on a CPU.

`python -m bench.checkpoints.full_size FOLDER` writes the 1.6B model there, for a peer to convert.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints import random_model, tiny, tiny_gemma
from bench.harness.models import SMOLLM

Builder = Callable[[Path], Path]

_QWEN3_5_2B = random_model.ModelShape(
    vocabulary=248320,
    text=(24, 2048, 6144, 8, 2, 256),
    tower=(24, 1024, 4096, 16),
    deepstack=(),
    recurrent=(16, 16, 128),
)


@contextmanager
def checkpoint_store(folder: Path | None) -> Iterator[Callable[[Builder], Path]]:
    """Yield a function that returns a builder's checkpoint, and builds it only if it is missing.

    Each one is a subfolder with its builder's name. Without `folder`, they are removed on exit.
    """
    with tempfile.TemporaryDirectory() as temporary:

        def stored(build: Builder) -> Path:
            target = Path(folder or temporary, build.__name__)
            if not target.exists():
                build(target.with_suffix(".partial")).rename(target)
            return target

        yield stored


def _save(folder: Path, auto_model: Any, config: Any) -> Path:
    """Write a bf16 model with `transformers`' own random initialisation."""
    torch.manual_seed(0)
    auto_model.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def text_model(folder: Path, model_type: str, **config_fields: Any) -> Path:
    """Write a model with a byte tokenizer. A size that is left out is that of a tiny model."""
    tokenizer = tiny.byte_tokenizer(["<|end|>"], eos_token="<|end|>")
    tokenizer.chat_template = tiny.parts_template("", "<|end|>")
    tokenizer.save_pretrained(folder)
    fields = tiny.text_config(tokenizer, **config_fields)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return _save(folder, transformers.AutoModelForCausalLM, config)


def llama_1_6b(folder: Path) -> Path:
    """Write a Llama with the layers of Qwen3-VL-2B. Its tokenizer is one that llama.cpp knows."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.model_max_length = 32768
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        num_hidden_layers=28,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        max_position_embeddings=tokenizer.model_max_length,
        eos_token_id=tokenizer.eos_token_id,
    )
    return _save(folder, transformers.AutoModelForCausalLM, config)


def qwen3_5_2b(folder: Path) -> Path:
    """Write a Qwen3.5-2B, with its tower."""
    config = transformers.AutoConfig.from_pretrained(random_model.describe(folder, _QWEN3_5_2B))
    config.tie_word_embeddings = True
    return _save(folder, transformers.AutoModelForImageTextToText, config)


def gemma4_e2b(folder: Path) -> Path:
    """Write a Gemma 4 E2B, with its vision tower and without its audio tower."""
    tokenizer = tiny_gemma.gemma_tokenizer()
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=tiny_gemma.TEMPLATE,
    )
    processor.save_pretrained(folder)
    text_config = {
        "num_hidden_layers": 35,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    }
    id_fields = [f"{name}_token_id" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")]
    config = transformers.AutoConfig.for_model(
        "gemma4",
        text_config=text_config,
        vision_config={"use_clipped_linears": True},
        video_token_id=processor.video_token_id,
        **{name: getattr(tokenizer, name) for name in id_fields},
    )
    return _save(folder, transformers.AutoModelForImageTextToText, config)


def qwen3_moe_4_layers(folder: Path) -> Path:
    """Write four of the 48 layers of Qwen3-VL-30B-A3B's decoder, with a twelfth of its head."""
    return text_model(
        folder,
        "qwen3_moe",
        vocab_size=151936 // 12,
        num_hidden_layers=4,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )


if __name__ == "__main__":
    with checkpoint_store(Path(sys.argv[1])) as stored:
        print(stored(llama_1_6b))
