"""Gets the reply of `transformers` to a chat, in fp32, for Foveal's to be compared with."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

_TOKEN_TYPES = "mm_token_type_ids"


class GreedyReply(NamedTuple):
    """The token ids of a prompt and of its greedy reply, with the reply's log-probabilities."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


class Reference:
    """A checkpoint that `transformers` has loaded in fp32."""

    def __init__(self, folder: Path) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )

    def greedy(self, chat: list[dict[str, Any]], num_tokens: int) -> GreedyReply:
        """Generate exactly `num_tokens` tokens, greedily.

        An image is a part such as `{"type": "image", "image": ...}`.
        """
        inputs = self._process(chat)
        result = self._model.generate(
            **transformers.BatchFeature(dict(inputs)).to(torch.float32),
            do_sample=False,
            max_new_tokens=num_tokens,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = result.sequences[0, -num_tokens:].tolist()
        logprobs = torch.cat(result.logits).log_softmax(-1)[range(num_tokens), tokens]
        return GreedyReply(inputs["input_ids"][0].tolist(), tokens, logprobs.tolist())

    def _process(self, chat: list[dict[str, Any]]) -> Any:
        """Return the model's inputs for a chat. The processor gets the images as a flat list."""
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        parts = [part for message in chat for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]

        options = {}
        bos_token = self._processor.tokenizer.bos_token
        if bos_token and text.startswith(bos_token):
            options["add_special_tokens"] = False
        # One processor leaves the token types out unless it is asked, though its model needs them.
        model_parameters = inspect.signature(self._model.forward).parameters
        if _TOKEN_TYPES in self._processor.model_input_names and _TOKEN_TYPES in model_parameters:
            options[f"return_{_TOKEN_TYPES}"] = True

        try:
            return self._processor(
                text=[text], images=images or None, return_tensors="pt", **options
            )
        except ValueError:
            if images:
                raise
            # This processor insists on an image, so its tokenizer takes the text alone.
            return self._processor.tokenizer([text], return_tensors="pt", **options)
