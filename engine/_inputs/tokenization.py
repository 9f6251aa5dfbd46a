"""Tokenises a rendered prompt with its media, and finds each tile's span. It runs in a worker."""

from itertools import islice
from typing import Annotated, Any, TypeAlias

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Modality
from engine._inputs.chat.parts import Part
from engine._inputs.length.text_meter import MAX_COUNTED_LENGTH
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.plan import EMBEDDINGS, MediaItem
from engine._models.loader import Model
from engine._models.long_text import WINDOW, WindowCache
from engine._models.step import Tile
from engine._outputs.replies import OutputMode
from engine._scheduler.sequence import Span

# What lies before, between and after a prompt's media parts: all strings, or all lists of ids.
Segments: TypeAlias = list[Any]

# A prompt is tokenised up to this many contexts. Of a longer one, a refusal gives a lower bound.
_MAX_CONTEXTS_COUNTED = 4


class RenderedPrompt(msgspec.Struct, frozen=True, kw_only=True):
    """A prompt whose media is not loaded yet."""

    segments: Segments  # This is empty if there are no parts.
    parts: list[Part]
    token_ids: list[int]  # If there are no parts, this is the whole prompt, already truncated.
    num_text_tokens: int
    message_tokens: dict[int, int]  # It counts the text of each message with parts, by its index.
    output_mode: OutputMode
    add_special_tokens: bool
    truncation: Truncation
    ignored_fields: tuple[str, ...]


class TokenizedPrompt(msgspec.Struct, frozen=True):
    """A prompt as the model gets it: its token ids, and the spans that take embeddings."""

    token_ids: list[int]
    spans: list[Span]
    output_mode: OutputMode = OutputMode()


class PromptTokenizer:
    """Turns the text and the decoded media of a prompt into token ids and spans."""

    def __init__(self, model: Model, max_model_len: int) -> None:
        self._model = model
        self._family = model.family
        self._max_model_len = max_model_len

    def encode(
        self,
        segments: Segments,
        media_texts: list[str],
        add_special_tokens: bool,
        truncation: Truncation,
        cache: WindowCache | None,
    ) -> list[int]:
        """Return the ids of the segments, with one of `media_texts` between each two."""
        tokenizer = self._model.tokenizer
        rest = zip(media_texts, segments[1:], strict=True)
        if not isinstance(segments[0], str):
            token_ids = list(segments[0])
            for media_text, segment in rest:
                token_ids += tokenizer.encode(media_text)
                token_ids += segment
            return token_ids

        # It is tokenised whole, as the end of an item's text can merge with the text that follows.
        text = segments[0] + "".join(media_text + segment for media_text, segment in rest)
        # As in `transformers`, a processor adds the start token unless the template wrote it.
        bos_token = self._family.tokenizer.bos_token
        has_bos = bool(bos_token) and text.startswith(bos_token)
        limit = _MAX_CONTEXTS_COUNTED * self._max_model_len
        if truncation.max_length is not None or truncation.budget.count_only:
            limit = max(limit, MAX_COUNTED_LENGTH)
        token_ids = tokenizer.encode(text, add_special_tokens and not has_bos, limit, cache)
        if len(token_ids) > limit and len(text) > WINDOW:
            # The tokenizer may have stopped early, so these ids cannot be counted or truncated.
            min_reply_tokens = truncation.budget.min_reply_tokens
            budget = TokenBudget(self._max_model_len, min_reply_tokens=min_reply_tokens)
            budget.check(len(token_ids))
        return token_ids

    def expand(
        self, rendered: RenderedPrompt, items: list[MediaItem], cache: WindowCache | None = None
    ) -> TokenizedPrompt:
        """Return the whole prompt, with each placeholder expanded to its item's tokens."""
        if not items:
            return TokenizedPrompt(rendered.token_ids, [], rendered.output_mode)
        media_texts = []
        for index, item in enumerate(items):
            media_text = self._family.numbered(item.text, index)
            media_texts.append(media_text)
        truncation = rendered.truncation
        token_ids = self.encode(
            rendered.segments, media_texts, rendered.add_special_tokens, truncation, cache
        )
        truncation.check(len(token_ids), exact=True)

        embedding_ids = set(self._family.embedding_tokens.values())
        embedding_ids.update(self._family.other_embedding_tokens)
        positions = [index for index, token in enumerate(token_ids) if token in embedding_ids]
        tiled_items = [(item.modality, item.tiles) for item in items]
        spans = self.make_spans(tiled_items, positions, "messages")
        is_chat = rendered.output_mode.chat
        token_ids, spans = truncation.apply(token_ids, spans, self._model, is_chat)
        return TokenizedPrompt(token_ids, spans, rendered.output_mode)

    def make_spans(
        self, items: list[tuple[Modality, list[Tile]]], positions: list[int], where: str
    ) -> list[Span]:
        """Deal the positions out to the items' tiles in order, and return a span for each tile."""
        num_embeddings = sum(tile.tokens for _, tiles in items for tile in tiles)
        if num_embeddings != len(positions):
            raise InvalidRequestError(
                f"the prompt has {len(positions)} places for the media's "
                f"{num_embeddings} embeddings",
                where,
            )
        remaining = iter(positions)
        spans = []
        for modality, tiles in items:
            bidirectional_tokens = 0
            if modality != "audio":
                bidirectional_tokens = self._family.bidirectional_tokens
            for tile in tiles:
                tile_positions = list(islice(remaining, tile.tokens))
                spans.append(_make_span(tile, tile_positions, bidirectional_tokens, where))
            spans[-1].ends_item = True
        return spans

    def check_prompt_ids(self, token_ids: object, param: str, truncation: Truncation) -> list[int]:
        """Return a caller's prompt as a list of valid ids, or raise if it is empty or too long."""
        valid_ids = self._check_ids(token_ids, param, min_length=1)
        truncation.check(len(valid_ids), exact=True)
        return valid_ids

    def decode(self, token_ids: object) -> str:
        """Return the text of a caller's token ids, with that of special tokens."""
        valid_ids = self._check_ids(token_ids, "token_ids", min_length=0)
        return self._model.tokenizer.decode_all(valid_ids)

    def _check_ids(self, token_ids: object, param: str, min_length: int) -> list[int]:
        if hasattr(token_ids, "tolist"):  # It is an array or a tensor.
            token_ids = token_ids.tolist()
        token_id = Annotated[int, msgspec.Meta(ge=0, lt=self._model.info.vocab_size)]
        expected = Annotated[list[token_id], msgspec.Meta(min_length=min_length)]
        valid_ids: list[int] = checked(token_ids, expected, param)
        return valid_ids


def _make_span(tile: Tile, positions: list[int], bidirectional_tokens: int, where: str) -> Span:
    """Return a tile's span. `bidirectional_tokens` bounds such a tile, and is 0 if it is causal."""
    bidirectional = bidirectional_tokens > 0
    span = Span(tile.mm_hash, positions, tile, grid=tile.grid, bidirectional=bidirectional)
    if (tile.grid or bidirectional) and positions[-1] - positions[0] >= tile.tokens:
        raise InvalidRequestError("the places of an image or a frame must be adjacent", where)
    if bidirectional and tile.tokens > bidirectional_tokens:
        message = f"an image or a frame may have {bidirectional_tokens} tokens"
        raise InvalidRequestError(message, where)
    if EMBEDDINGS in tile.tensors:
        span.set_embeddings(tile.tensors[EMBEDDINGS])
    return span
