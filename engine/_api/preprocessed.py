"""The forms of a prompt, among them those that skip the chat template or the processor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from engine._api.settings import Modality

if TYPE_CHECKING:
    from torch import Tensor


class Input(msgspec.Struct, frozen=True):
    """A prompt and its options as a caller gave them, unchecked."""

    prompt: object
    tools: object = None
    cache_salt: object = None
    mm_processor_kwargs: object = None
    media_io_kwargs: object = None
    chat_template_kwargs: object = None
    reasoning_effort: object = None
    add_generation_prompt: object = None
    continue_final_message: object = None
    add_special_tokens: object = None
    truncate_prompt_tokens: object = None
    truncation_side: object = None
    priority: object = None
    adapter: object = None
    tenant: str | None = None  # set by the engine, from `Engine.tenant`


class RawPrompt(msgspec.Struct, frozen=True):
    """Text or token ids that get no chat template. Special tokens in the text are parsed.

    `media` holds content parts, one for each of the model's placeholders in `content`.
    `templated` says that it is a chat that has been through the template, as a gateway sends.
    Stop strings and grammars then start after the reply's thought, which stays in its text.
    """

    content: str | Sequence[int]
    media: Sequence[Mapping[str, Any]] = ()
    templated: bool = False


class Placeholder(msgspec.Struct, frozen=True):
    """A range of the prompt that takes embeddings.

    They go where `is_embed` is true, or without it, to the model's placeholder token.
    """

    offset: int
    length: int
    is_embed: Sequence[bool] | None = None


class Layout(msgspec.Struct, frozen=True):
    """How a tensor divides among items.

    `batched` has one entry for each item. `flat` joins the items along its first axis, and the
    tensor named by `sizes` holds their lengths. `shared` belongs to every item.
    """

    kind: Literal["batched", "flat", "shared"]
    sizes: str | None = None


class MediaInputs(msgspec.Struct, frozen=True):
    """The items of one modality, in prompt order.

    `hashes` are only labels: the caches go by the tensors themselves.
    """

    placeholders: Sequence[Placeholder]
    tensors: Mapping[str, Tensor]
    layouts: Mapping[str, Layout]
    hashes: Sequence[str] | None = None


class Preprocessed(msgspec.Struct, frozen=True):
    """Expanded token ids, and the tensors for their placeholders.

    `Engine.preprocess` also fills in `scaled_media` and `dropped_frames`, as a stream has them.
    """

    token_ids: Sequence[int]
    media: Mapping[Modality, MediaInputs] = {}
    scaled_media: Mapping[str, tuple[int, int]] = {}
    dropped_frames: Mapping[str, int] = {}
