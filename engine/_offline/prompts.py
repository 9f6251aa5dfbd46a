"""Reads the arguments of `LLM`, which may have vLLM's forms, as the engine's prompts.

`read_prompt` and `as_completion_prompt` run on the event loop, and the rest on the caller's thread.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from PIL.Image import Image

from engine._api.errors import InvalidRequestError
from engine._api.options import RequestOptions
from engine._api.params import SamplingParams
from engine._api.preprocessed import Preprocessed, RawPrompt

_OPTION_KEYS = ("mm_processor_kwargs", "cache_salt")
_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", *_OPTION_KEYS)
_MODALITIES = ("image", "video", "audio")


def as_items(prompts: Any) -> Iterable[Any]:
    """Return one prompt as a list of one, and several prompts as they are."""
    if isinstance(prompts, str | bytes | Mapping | RawPrompt | Preprocessed):
        return [prompts]
    if _is_token_ids(prompts) or _is_chat(prompts):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise TypeError(f"expected a prompt or several, and got {type(prompts).__name__}")
    return prompts


def count_items(items: Iterable[Any]) -> int | None:
    """Return the number of items, or None if it is unknown until they have been read."""
    return len(items) if isinstance(items, Sized) else None


def with_params(
    prompts: Iterable[Any], params: SamplingParams | Iterable[SamplingParams] | None
) -> tuple[Iterable[tuple[Any, SamplingParams | None]], int | None]:
    """Return each prompt with its parameters, and the number of prompts if that is known."""
    num_prompts = count_items(prompts)
    if params is None or isinstance(params, SamplingParams):
        return ((prompt, params) for prompt in prompts), num_prompts

    params_list = list(params) if isinstance(params, Iterable) else [params]
    if not all(isinstance(each, SamplingParams) for each in params_list):
        message = "must be a SamplingParams of Foveal's, or a list of them"
        raise InvalidRequestError(message, "sampling_params")
    # The lengths are compared before any work is done, so a generator has to be read to its end.
    prompt_list = list(prompts)
    if len(params_list) != len(prompt_list):
        message = f"there are {len(params_list)} for {len(prompt_list)} prompts"
        raise InvalidRequestError(message, "sampling_params")
    return zip(prompt_list, params_list, strict=True), len(prompt_list)


def read_prompt(item: Any, options: RequestOptions) -> tuple[Any, RequestOptions]:
    """Return an item as a prompt of the engine, and the call's options with the item's own.

    Token ids and vLLM's dictionaries become a `RawPrompt`. The engine checks any other item.
    """
    if _is_token_ids(item):
        return RawPrompt(item), options
    if not isinstance(item, Mapping):
        return item, options

    for key in item:
        if key not in _KEYS:
            message = f"a prompt has no such key; the keys are {', '.join(_KEYS)}"
            raise InvalidRequestError(message, str(key)[:100])
    # A prompt that has both is a text with the ids that it was tokenised to.
    content = item.get("prompt_token_ids")
    if content is None:
        content = item.get("prompt")
    if content is None:
        raise InvalidRequestError("it needs prompt or prompt_token_ids", "prompt")
    own_options: Any = {key: item[key] for key in _OPTION_KEYS if item.get(key) is not None}
    return RawPrompt(content, _media_parts(item.get("multi_modal_data"))), options | own_options


def as_completion_prompt(prompt: Any) -> Any:
    """Return a prompt as `LLM.generate` means it: a string is text to continue, and not a chat."""
    if isinstance(prompt, str):
        return RawPrompt(prompt)
    if isinstance(prompt, RawPrompt | Preprocessed) or isinstance(_first(prompt), Mapping):
        return prompt
    # The engine would take anything else for a chat, and blame an argument that was not passed.
    expected = "a string, a list of token ids, a dictionary or a list of messages"
    raise InvalidRequestError(f"expected {expected}, and got {type(prompt).__name__}", "prompt")


def _media_parts(data: object) -> list[dict[str, Any]]:
    """Return a content part for each item of vLLM's `multi_modal_data`, in the order given."""
    if data is None:
        return []
    if not isinstance(data, Mapping) or any(key not in _MODALITIES for key in data):
        message = "must be a dictionary whose keys are image, video or audio"
        raise InvalidRequestError(message, "multi_modal_data")
    parts = []
    for modality, value in data.items():
        is_one_video = modality == "video" and _is_image(_first(value))
        sources = value if isinstance(value, list) and not is_one_video else [value]
        parts += [{"type": modality, modality: source} for source in sources]
    return parts


def _first(value: object) -> object:
    """Return the first entry of a list or a tuple, or None for anything else."""
    if isinstance(value, list | tuple) and value:
        return value[0]
    return None


def _is_token_ids(value: object) -> bool:
    return isinstance(_first(value), int)


def _is_chat(value: object) -> bool:
    first = _first(value)
    return isinstance(first, Mapping) and ("role" in first or "content" in first)


def _is_image(value: object) -> bool:
    return isinstance(value, Image) or getattr(value, "ndim", None) == 3
