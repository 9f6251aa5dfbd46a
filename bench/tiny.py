"""Tiny checkpoints with random weights, built offline, for the stress run and the tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer(specials: Sequence[str], **roles: Any) -> Any:
    """One token for each byte, one merge (two newlines), and the special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def text_config(tokenizer: Any, **changes: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer) + 3,  # published models pad their vocabularies too
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    } | changes


def save(folder: Path, model: Any, processor: Any, **options: Any) -> Path:
    """Weights are drawn large enough that the output depends on every input."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.data = noise * 1.5 / weight[0].numel() ** 0.5
        else:
            weight.data = noise * 0.1 + name.endswith("weight")
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


def text_model(folder: Path, model_type: str = "llama", **changes: Any) -> Path:
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>")
    tokenizer.chat_template = CHATML
    config = transformers.AutoConfig.for_model(model_type, **text_config(tokenizer, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    return save(folder, model, tokenizer, max_shard_size="40KB")


def smolvlm(folder: Path) -> Path:
    """SmolVLM2 with tiles of 48 pixels and 9 tokens. A 4:3 image has 13, as in the real one."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    tokenizer = byte_tokenizer([*marks, "<global-img>", *grid], eos_token="<end_of_utterance>")
    tile = {"longest_edge": 48}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 192}, max_image_size=tile),
        tokenizer,
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, fps=1, num_frames=8),
        image_seq_len=9,
        chat_template=_SMOLVLM_TEMPLATE,
    )
    config = transformers.SmolVLMConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 48,
            "patch_size": 8,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        **{"pad_token_id": None},
        scale_factor=2,
    )
    return save(folder, transformers.SmolVLMForConditionalGeneration(config), processor)
