"""What `transformers` replies to a chat, in fp32."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

_KINDS = "mm_token_type_ids"  # one processor leaves them out, though its model needs them


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


class Reference:
    def __init__(self, folder: Path) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )

    def greedy(self, chat: list[dict[str, Any]], count: int) -> Reply:
        """Pictures are parts such as `{"type": "image", "image": ...}`, and go as a flat list."""
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        parts = [part for message in chat for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        bos = self._processor.tokenizer.bos_token
        kinds = _KINDS in self._processor.model_input_names
        kinds &= _KINDS in inspect.signature(self._model.forward).parameters
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        options |= {f"return_{_KINDS}": True} if kinds else {}
        try:
            inputs = self._processor(
                text=[text], images=images or None, return_tensors="pt", **options
            )
        except ValueError:
            if images:
                raise
            # It insists on a picture.
            inputs = self._processor.tokenizer([text], return_tensors="pt", **options)
        result = self._model.generate(
            **transformers.BatchFeature(dict(inputs)).to(torch.float32),
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = result.sequences[0, -count:].tolist()
        logprobs = torch.cat(result.logits).log_softmax(-1)[range(count), tokens]
        return Reply(inputs["input_ids"][0].tolist(), tokens, logprobs.tolist())
