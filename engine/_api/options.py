"""The keywords that go with a prompt, as a caller gives them. Any thread may use this module.

`_inputs/request.py` validates them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec


class RequestOptions(TypedDict, total=False):
    """The keywords that every call with a prompt takes. None is the same as leaving one out."""

    # These decide what the chat template writes.
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None

    # These decide how the text is tokenised and truncated.
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None

    # These let a long chat lose its oldest media and turns.
    truncation: Literal["auto", "disabled"] | None
    keep_last_images: int | None

    # These decide how media is sampled and sized.
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None

    # These decide how the request runs. `adapter` is the name of a LoRA adapter.
    cache_salt: str | None
    priority: int | None
    adapter: str | None
    publish_kv_events: bool | None


class UncheckedRequest(msgspec.Struct, frozen=True):
    """A prompt and its options, whose values may be anything until they are validated."""

    prompt: Any
    options: RequestOptions

    def __post_init__(self) -> None:
        check_option_names(self.options)


def check_option_names(options: RequestOptions) -> None:
    """Raise `TypeError` for an unknown keyword, as Python does not check `**options` itself."""
    for name in options:
        if name not in RequestOptions.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument '{name}'")
