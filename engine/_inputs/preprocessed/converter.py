"""Exports a prompt as a `Preprocessed`, and accepts one from a caller. It runs in a worker."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import MediaInputs, Preprocessed
from engine._api.settings import Modality, Settings
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.limits import check_media_limits
from engine._inputs.media.plan import MediaItem
from engine._inputs.media.processor import MediaProcessor
from engine._inputs.preprocessed.layouts import embed_positions, join_items, split_items
from engine._inputs.tokenization import PromptTokenizer, RenderedPrompt, TokenizedPrompt
from engine._models.loader import Model
from engine._models.step import Tile
from engine._scheduler.sequence import Span


class PreprocessedPrompts:
    """Converts between the public `Preprocessed` and the engine's own form of a prompt."""

    def __init__(
        self,
        model: Model,
        tokenizer: PromptTokenizer,
        processor: MediaProcessor,
        settings: Settings,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._processor = processor
        self._settings = settings

    def export(self, rendered: RenderedPrompt, items: list[MediaItem]) -> Preprocessed:
        """Return the expanded token ids, and the items' tensors joined by modality."""
        for part in rendered.parts:
            if part.embedded:
                raise InvalidRequestError("embeddings need no preprocessing", part.where)
        prompt = self._tokenizer.expand(rendered, items)
        remaining_spans = iter(prompt.spans)
        by_modality: dict[Modality, list[tuple[MediaItem, list[Span]]]] = {}
        for item in items:
            item_spans = list(islice(remaining_spans, len(item.tiles)))
            by_modality.setdefault(item.modality, []).append((item, item_spans))
        family = self._model.family
        media = {modality: join_items(group, family) for modality, group in by_modality.items()}
        return Preprocessed(prompt.token_ids, media)

    def accept(
        self, prompt: Preprocessed, salt: str | None, truncation: Truncation
    ) -> TokenizedPrompt:
        """Check everything in a caller's prompt that the device would otherwise trip over."""
        token_ids = self._tokenizer.check_prompt_ids(prompt.token_ids, "token_ids", truncation)
        spans: list[Span] = []
        items_so_far: list[tuple[Modality, str]] = []
        taken_positions: set[int] = set()
        for modality, inputs in checked(prompt.media, dict[Modality, Any], "media").items():
            where = f"media.{modality}"
            if not isinstance(inputs, MediaInputs) or not isinstance(inputs.tensors, Mapping):
                raise InvalidRequestError("must be a MediaInputs", where)
            items = split_items(inputs, self._settings.max_media_items, where)
            items_so_far += [(modality, where)] * len(items)
            # Even with no items, the modality must be one that the model takes.
            check_media_limits(items_so_far or [(modality, where)], self._model, self._settings)
            try:
                tiled = [(modality, self._processor.tiles(modality, item, salt)) for item in items]
            except ValueError as error:
                raise InvalidRequestError(str(error), where) from None
            embedding_token = self._model.family.embedding_tokens[modality]
            ranges = embed_positions(inputs, token_ids, embedding_token, taken_positions, where)
            spans += self._make_spans(tiled, ranges, where)

        spans.sort(key=lambda span: span.positions[0])
        for earlier, later in pairwise(spans):
            if earlier.positions[-1] > later.positions[0]:
                raise InvalidRequestError("one item lies inside a tile of another", "media")
        token_ids, spans = truncation.apply(token_ids, spans, self._model, is_chat=True)
        return TokenizedPrompt(token_ids, spans)

    def _make_spans(
        self, items: list[tuple[Modality, list[Tile]]], ranges: list[list[int]], where: str
    ) -> list[Span]:
        if len(ranges) != len(items):  # The ranges are runs of patch tokens, not one for each item.
            return self._tokenizer.make_spans(items, list(chain.from_iterable(ranges)), where)
        spans = []
        for item, positions in zip(items, ranges, strict=True):
            spans += self._tokenizer.make_spans([item], positions, where)
        return spans


def bytes_to_accept(prompt: Preprocessed) -> int:
    """Return the bytes for a copy of each tensor, at least in float32, and to check the largest."""
    sizes = [0]
    with suppress(AttributeError, TypeError):  # `accept` says what is wrong with them.
        for inputs in prompt.media.values():
            tensors = inputs.tensors.values()
            sizes += [tensor.nbytes * max(1, 4 // tensor.itemsize) for tensor in tensors]
    return sum(sizes) + 2 * max(sizes)
