"""A checkpoint's own processor, on one picture at a time."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from engine._models.families.family import Cost, Processed
from engine._models.general.refusal import refusal
from media import MediaError

_WORDS = ("Is this", "or this", "larger?")  # around the placeholders
_KINDS = "mm_token_type_ids"  # a processor may leave them out, though its model needs them
_SHAPES = ((150, 90), (70, 130))
_EXTREMES = ((1600, 1600), (2400, 400), (500, 2000), (32, 32))
_STRIPS = ((4000, 21), (21, 4000))  # may fill many tiles and keep few tokens
_CROPPING = (
    "pan_and_scan_min_crop_size",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_ratio_to_activate",
)
Keywords = Mapping[str, Any]  # for the processor, to size a picture
_DEFAULTS: Keywords = MappingProxyType({})


class _Listener:
    """Passes for a tokenizer, and keeps the text that it was given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, *args, **options)


def _marks(processor: Any) -> tuple[str, str, str]:
    """A picture's placeholder, between the special tokens that the chat template puts round it."""
    placeholder, plain, text = str(getattr(processor, "image_token", None) or ""), "", ""
    word = {"type": "text", "text": "Word"}
    with suppress(Exception):  # it may have no template, or be given another
        plain, text = (
            processor.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
            for parts in ([word], [{"type": "image"}, word])
        )
    if len(text) > len(plain) and not (placeholder and placeholder in text):
        at = next((n for n, each in enumerate(plain) if each != text[n]), len(plain))
        return "", text[at : at + len(text) - len(plain)].strip(), ""
    if not placeholder:
        raise refusal("its processor has no placeholder for a picture")
    own = (t for t in processor.tokenizer.get_added_vocab() if text.count(t) > plain.count(t))
    run = f"((?:{'|'.join(re.escape(token) for token in own if token != placeholder)})*)"
    found = re.search(run + re.escape(placeholder) + run, text)
    return (found[1], placeholder, found[2]) if found else ("", placeholder, "")


class Pictures:
    """Safe from several threads, as all of them call its tokenizer with the same options."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._tokenizer = deepcopy(processor.tokenizer)  # the engine takes over the other
        self._options = {f"return_{_KINDS}": True} if _KINDS in processor.model_input_names else {}
        defaults = getattr(processor, "images_kwargs", None) or {}
        self.pans_and_scans = all(name in defaults for name in _CROPPING)
        start, self.placeholder, end = _marks(processor)
        words = (_WORDS[0] + start, end + _WORDS[1] + start, end + _WORDS[2])
        self._before, self._after = words[0], words[2]
        pictures = [Image.new("RGB", shape, "gray") for shape in _SHAPES]
        text, self.pair = self._call(self.placeholder.join(words), pictures)
        if not (text.startswith(words[0]) and text.endswith(words[2])):
            raise refusal("its processor adds to the text around the pictures")
        self.singles = list(map(self.process, pictures))
        first, second = (each.text for each in self.singles)
        self._counts = words[1] + second not in text
        second = self.numbered(second, 1)
        adjacent, _ = self._call(self.placeholder.join((words[0], end + start, words[2])), pictures)
        for between, whole in ((words[1], text), (end + start, adjacent)):
            if whole != words[0] + first + between + second + words[2]:
                raise refusal("its processor words a picture by what stands beside it")
        self._follow(text, self.pair["input_ids"][0].tolist())

    def numbered(self, text: str, index: int) -> str:
        """Some processors write a picture's number in its text."""
        if not self._counts:
            return text
        return re.sub(r"\d", lambda digit: str(int(digit[0]) + index), text, count=1)

    @cached_property
    def samples(self) -> dict[tuple[int, int], Processed]:
        """Pictures of all output_mode of shapes. `Costs` drops them."""
        seen = dict(zip(_SHAPES, self.singles, strict=True))
        for shape in (*_EXTREMES, *_STRIPS):
            with suppress(ValueError):  # it would refuse a caller's too
                seen[shape] = self.process(Image.new("RGB", shape))
        return seen

    def own_tokens(self) -> set[int]:
        """All that it writes for pictures. None of them may be one that a caller can write."""
        texts = (each.text for each in self.samples.values())
        ids = {
            id_ for text in texts for id_ in self._tokenizer.encode(text, add_special_tokens=False)
        }
        if not ids <= {id_ for id_, t in self._tokenizer.added_tokens_decoder.items() if t.special}:
            raise refusal("its pictures take the places of several tokens, among plain text")
        return ids

    def _follow(self, text: str, ids: list[int]) -> None:
        """Has the engine's tokenizer start a prompt as the processor does."""
        tokenizer, own = self._tokenizer, self._processor.tokenizer.backend_tokenizer
        plain = tokenizer.encode(text, add_special_tokens=False)
        if ids == plain:
            own.post_processor = None
        elif ids == [tokenizer.bos_token_id, *plain]:
            own.post_processor = TemplateProcessing("start $A", special_tokens=[("start", ids[0])])
        elif ids != tokenizer.encode(text):
            raise refusal("its processor changes the tokens of the text")

    def _call(
        self, text: str, pictures: Sequence[Image.Image], keywords: Keywords = _DEFAULTS
    ) -> tuple[str, dict[str, Tensor]]:
        """With a flat list, in which some processors treat each picture as if it were alone."""
        processor = copy(self._processor)
        processor.tokenizer = listener = _Listener(self._tokenizer)
        options = self._options | deepcopy(dict(keywords))
        made = processor(text=[text], images=list(pictures), return_tensors="pt", **options)
        tensors = {name: torch.as_tensor(each) for name, each in made.items() if each is not None}
        return listener.text.removeprefix(self._tokenizer.bos_token or ""), tensors

    def process(self, picture: Image.Image, keywords: Keywords = _DEFAULTS) -> Processed:
        """Its tensors are those of a short prompt around it."""
        text, tensors = self._call(
            self._before + self.placeholder + self._after, [picture], keywords
        )
        return Processed(text[len(self._before) : -len(self._after)], tensors)

    def estimate(self, width: int, height: int, keywords: Keywords = _DEFAULTS) -> int | None:
        with suppress(Exception):  # few promise it, and for few sizes
            counts = self._processor._get_num_multimodal_tokens(
                image_sizes=[[height, width]], **deepcopy(dict(keywords))
            )
            return int(counts["num_image_tokens"][0]) * (1 + self.crops(width, height, keywords))
        return None

    def crops(self, width: int, height: int, keywords: Keywords) -> int:
        """Return how many crops Gemma 3's pan and scan adds to a picture."""
        if not keywords.get("do_pan_and_scan"):
            return 0
        options = {**self._processor.images_kwargs, **keywords}
        cropping = {name: options[name] for name in _CROPPING}
        shape = torch.empty(height, width, device="meta")
        return len(self._processor.image_processor.pan_and_scan_batched(shape, **cropping))


class Costs:
    """From the processor's own count of tokens, if that held on trial. Otherwise the tokens are
    the fewest that were seen, so that nothing is refused for them, and the bytes the most."""

    def __init__(self, pictures: Pictures, token: int) -> None:
        self._pictures, seen = pictures, pictures.samples
        del pictures.samples
        tokens = {s: int((each.tensors["input_ids"] == token).sum()) for s, each in seen.items()}
        lengths = {s: each.tensors["input_ids"].numel() for s, each in seen.items()}
        sizes = {s: sum(t.nbytes for t in each.tensors.values()) for s, each in seen.items()}
        self.is_exact = all(tokens[s] <= (pictures.estimate(*s) or 0) <= lengths[s] for s in seen)
        self._fewest, self.most_tokens = min(tokens.values()), max(tokens.values())
        self._token_bytes = max(math.ceil(sizes[s] / tokens[s]) for s in seen if s not in _STRIPS)
        strips = [sizes.get(shape, 0) for shape in _STRIPS]
        self._strip_bytes = max(*strips, min(sizes.values()))  # the least has the prompt's tensors
        self._most_bytes = max(sizes.values())

    def __call__(
        self, width: int, height: int, keywords: Keywords = _DEFAULTS, padding: float = 1
    ) -> Cost:
        """`padding` is how many times more of it the keywords allow than the defaults do."""
        tokens = self._pictures.estimate(width, height, keywords) if self.is_exact else None
        if tokens:
            size = tokens * self._token_bytes + math.ceil(self._strip_bytes * padding)
            tiles = 1 + self._pictures.crops(width, height, keywords)
            # Keywords can enlarge a picture, and the processor copies it as it normalises.
            scratch = 2 * size if keywords else 0
            return Cost(tokens, size, (width, height), tiles, scratch)
        if keywords:
            raise MediaError("the model's processor cannot size it with these mm_processor_kwargs")
        # A grid of tiles may be fuller for a shape that was not tried, and some have no bound.
        growth = max(2, width * height / math.prod(_EXTREMES[0]))
        return Cost(self._fewest, math.ceil(self._most_bytes * growth), (width, height))
