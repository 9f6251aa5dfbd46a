"""Calls a checkpoint's own `transformers` processor on one image at a time.

The processor is given a short prompt around the image's placeholder. The text that it hands its
tokenizer shows what it has expanded the placeholder to:

    given       Is this<image>larger?
    tokenised   Is this<start><patch><patch><end>larger?

At start-up, prompts with two images check that this expansion does not depend on its neighbours.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from engine._models.families.processors import Processed
from engine._models.general.refusal import refusal

Keywords = Mapping[str, Any]  # These tell the processor how to size an image.
NO_KEYWORDS: Keywords = MappingProxyType({})

LARGE_SQUARE = (1600, 1600)
STRIP_SIZES = ((4000, 21), (21, 4000))  # A strip may fill many tiles and keep few tokens.
_EXTREME_SIZES = (LARGE_SQUARE, (2400, 400), (500, 2000), (32, 32))
_TRIAL_SIZES = ((150, 90), (70, 130))
_TOKEN_TYPES = "mm_token_type_ids"  # A processor may leave these out, though its model needs them.
_PAN_AND_SCAN_OPTIONS = (
    "pan_and_scan_min_crop_size",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_ratio_to_activate",
)


class _RecordingTokenizer:
    """Passes for a tokenizer, and keeps the text that it was last given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.text = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, *args, **options)


class _ImageMarkup(NamedTuple):
    """An image's placeholder, and the special tokens that the chat template puts around it."""

    start: str
    placeholder: str
    end: str


def _render_without_and_with_image(processor: Any) -> tuple[str, str]:
    """Return a short chat's prompt without an image and with one, or two empty strings."""

    def render(*parts: dict[str, str]) -> str:
        chat = [{"role": "user", "content": list(parts)}]
        return str(processor.apply_chat_template(chat, tokenize=False))

    word = {"type": "text", "text": "Word"}
    with suppress(Exception):  # It may have no template, or be given another one later.
        return render(word), render({"type": "image"}, word)
    return "", ""


def _common_prefix_length(shorter: str, longer: str) -> int:
    for index, character in enumerate(shorter):
        if character != longer[index]:
            return index
    return len(shorter)


def _find_image_markup(processor: Any) -> _ImageMarkup:
    placeholder = str(getattr(processor, "image_token", None) or "")
    without_image, with_image = _render_without_and_with_image(processor)
    num_added = len(with_image) - len(without_image)
    if num_added > 0 and not (placeholder and placeholder in with_image):
        # The template has a placeholder of its own, which is whatever it adds for the image.
        offset = _common_prefix_length(without_image, with_image)
        return _ImageMarkup("", with_image[offset : offset + num_added].strip(), "")
    if not placeholder:
        raise refusal("its processor has no placeholder for an image")

    added_tokens = [
        token
        for token in processor.tokenizer.get_added_vocab()
        if token != placeholder and with_image.count(token) > without_image.count(token)
    ]
    run_of_tokens = f"((?:{'|'.join(map(re.escape, added_tokens))})*)"
    match = re.search(run_of_tokens + re.escape(placeholder) + run_of_tokens, with_image)
    if match is None:
        return _ImageMarkup("", placeholder, "")
    return _ImageMarkup(match[1], placeholder, match[2])


class HfProcessor:
    """A checkpoint's processor, checked to treat each image by itself.

    It is safe from several threads, as all of them call its tokenizer with the same options.
    """

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._tokenizer = deepcopy(processor.tokenizer)  # The engine takes over the original.
        self._call_options: dict[str, Any] = {}
        if _TOKEN_TYPES in processor.model_input_names:
            self._call_options[f"return_{_TOKEN_TYPES}"] = True
        defaults = getattr(processor, "images_kwargs", None) or {}
        self.has_pan_and_scan = all(name in defaults for name in _PAN_AND_SCAN_OPTIONS)
        self._samples: dict[tuple[int, int], Processed] = {}

        markup = _find_image_markup(processor)
        self.placeholder = markup.placeholder
        self._text_before = f"Is this{markup.start}"
        self._text_after = f"{markup.end}larger?"
        text_between = f"{markup.end}or this{markup.start}"
        images = [Image.new("RGB", size, "gray") for size in _TRIAL_SIZES]
        two_placeholders = self._prompt(self.placeholder, text_between, self.placeholder)
        text, self.two_image_inputs = self._call(two_placeholders, images)
        if not (text.startswith(self._text_before) and text.endswith(self._text_after)):
            raise refusal("its processor adds to the text around the images")

        self.single_images = [self.process(image) for image in images]
        self._numbers_images = text_between + self.single_images[1].text not in text
        text_of_adjacent = markup.end + markup.start
        adjacent_placeholders = self._prompt(self.placeholder, text_of_adjacent, self.placeholder)
        adjacent_text, _ = self._call(adjacent_placeholders, images)
        self._check_expansion(text, text_between)
        self._check_expansion(adjacent_text, text_of_adjacent)
        self._match_start_of_prompt(text, self.two_image_inputs["input_ids"][0].tolist())

    def _prompt(self, *pieces: str) -> str:
        return self._text_before + "".join(pieces) + self._text_after

    def _check_expansion(self, text: str, text_between: str) -> None:
        """Refuse a processor that writes two images otherwise than it writes each alone."""
        first, second = self.single_images
        if text != self._prompt(first.text, text_between, self.numbered(second.text, 1)):
            raise refusal("its processor expands an image's placeholder by its neighbours")

    def _match_start_of_prompt(self, text: str, ids: list[int]) -> None:
        """Have the engine's tokenizer start a prompt with the tokens that the processor does."""
        engine_tokenizer = self._processor.tokenizer.backend_tokenizer
        plain_ids = self._tokenizer.encode(text, add_special_tokens=False)
        if ids == plain_ids:
            engine_tokenizer.post_processor = None
        elif ids == [self._tokenizer.bos_token_id, *plain_ids]:
            add_bos = TemplateProcessing("start $A", special_tokens=[("start", ids[0])])
            engine_tokenizer.post_processor = add_bos
        elif ids != self._tokenizer.encode(text):
            raise refusal("its processor changes the tokens of the text")

    def numbered(self, text: str, index: int) -> str:
        """Return an image's text for that index in a prompt, as some processors number images."""
        if not self._numbers_images:
            return text
        return re.sub(r"\d", lambda digit: str(int(digit[0]) + index), text, count=1)

    def _get_samples(self) -> dict[tuple[int, int], Processed]:
        """Return processed images of many shapes, by their sizes. They are made on first use."""
        if not self._samples:
            self._samples = dict(zip(_TRIAL_SIZES, self.single_images, strict=True))
            for size in (*_EXTREME_SIZES, *STRIP_SIZES):
                with suppress(ValueError):  # It would refuse a caller's image of this size too.
                    self._samples[size] = self.process(Image.new("RGB", size))
        return self._samples

    def take_samples(self) -> dict[tuple[int, int], Processed]:
        """Return processed images of many shapes, and stop holding them, as they are large."""
        samples = self._get_samples()
        self._samples = {}
        return samples

    def image_tokens(self) -> set[int]:
        """Return every token that is written for images. A caller must be unable to write any."""
        ids = set()
        for sample in self._get_samples().values():
            ids.update(self._tokenizer.encode(sample.text, add_special_tokens=False))
        added_tokens = self._tokenizer.added_tokens_decoder
        special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        if not ids <= special_ids:
            raise refusal("its images take the places of several tokens, among plain text")
        return ids

    def _call(
        self, text: str, images: Sequence[Image.Image], keywords: Keywords = NO_KEYWORDS
    ) -> tuple[str, dict[str, Tensor]]:
        """Return the text that the processor tokenises, and its tensors.

        The images go as a flat list, in which some processors treat each as if it were alone.
        """
        recorder = _RecordingTokenizer(self._tokenizer)
        processor = copy(self._processor)
        processor.tokenizer = recorder
        options = self._call_options | deepcopy(dict(keywords))
        outputs = processor(text=[text], images=list(images), return_tensors="pt", **options)
        tensors = {
            name: torch.as_tensor(value) for name, value in outputs.items() if value is not None
        }
        return recorder.text.removeprefix(self._tokenizer.bos_token or ""), tensors

    def process(self, image: Image.Image, keywords: Keywords = NO_KEYWORDS) -> Processed:
        """Return an image's text, and the tensors of a short prompt around it."""
        text, tensors = self._call(self._prompt(self.placeholder), [image], keywords)
        return Processed(text[len(self._text_before) : -len(self._text_after)], tensors)

    def estimate_tokens(
        self, width: int, height: int, keywords: Keywords = NO_KEYWORDS
    ) -> int | None:
        """Return the processor's own count of an image's tokens, or None if it gives none."""
        with suppress(Exception):  # Few processors promise a count, and only for some sizes.
            counts = self._processor._get_num_multimodal_tokens(
                image_sizes=[[height, width]], **deepcopy(dict(keywords))
            )
            num_tiles = 1 + self.num_crops(width, height, keywords)
            return int(counts["num_image_tokens"][0]) * num_tiles
        return None

    def num_crops(self, width: int, height: int, keywords: Keywords) -> int:
        """Return how many crops Gemma 3's pan and scan adds to an image."""
        if not keywords.get("do_pan_and_scan"):
            return 0
        options = {**self._processor.images_kwargs, **keywords}
        crop_options = {name: options[name] for name in _PAN_AND_SCAN_OPTIONS}
        shape_only = torch.empty(height, width, device="meta")
        return len(self._processor.image_processor.pan_and_scan_batched(shape_only, **crop_options))
