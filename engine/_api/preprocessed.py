"""The forms of a prompt, among them those that skip the chat template or the processor.

Any thread may use them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from engine._api.settings import Modality

if TYPE_CHECKING:
    from torch import Tensor


class RawPrompt(msgspec.Struct, frozen=True):
    """A prompt of text or token ids that gets no chat template. Its special tokens are parsed.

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
    """Says how a tensor divides among items.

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
    """A prompt of expanded token ids, with the tensors for their placeholders.

    `Engine.preprocess` also fills in `scaled_media`, `dropped_frames` and `dropped_input`, as a
    stream has them.
    """

    token_ids: Sequence[int]
    media: Mapping[Modality, MediaInputs] = {}
    scaled_media: Mapping[str, tuple[int, int]] = {}
    dropped_frames: Mapping[str, int] = {}
    dropped_input: Sequence[str] = ()


Content: TypeAlias = str | Sequence[Mapping[str, Any]]  # It is a text, or content parts.
Messages: TypeAlias = str | Sequence[Mapping[str, Any]] | RawPrompt
Prompt: TypeAlias = Messages | Preprocessed
