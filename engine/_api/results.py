"""The values that the engine gives back. Any thread may read them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import msgspec

from engine._api.settings import Modality
from engine._api.timing import Interval, Timing

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "repetition"]
ToolCallFormat = Literal[
    "qwen",
    "qwen_xml",
    "gemma4",
    "lfm2",
    "llama4_json",
    "llama4_pythonic",
    "mistral",
    "mistral_json",
    "glm",
    "glm_compact",
]
Sizes = Mapping[str, tuple[int, int]]  # It maps a content part's name to a width and a height.


class Adjustments(msgspec.Struct, frozen=True):
    """Records where the engine has departed from a request, so that its reply can say so."""

    scaled_media: Sizes = {}
    dropped_frames: Mapping[str, int] = {}
    ignored_fields: Sequence[str] = ()
    dropped_input: Sequence[str] = ()


class Usage(msgspec.Struct, frozen=True):
    """Counts a request's tokens. `cached_tokens` of the prompt came from the prefix cache.

    `reasoning_tokens` of the completion are the thought's, without its markers. Of the tokens
    that were drafted from a `prediction`, the rejected ones are no part of the completion.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Return the tokens of the prompt and of the completion together."""
        return self.prompt_tokens + self.completion_tokens


# The garbage collector does not track these, as millions of them would slow it.
class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token's log-probability under the model, before penalties and temperature."""

    token_id: int
    token: str
    bytes: bytes  # They are exact, even where the token is only part of a character.
    logprob: float
    top: "tuple[Logprob, ...]" = ()  # These are the likeliest tokens at that position.
    rank: int | None = None  # It counts from 1 among all tokens, and only a prompt's token has it.


class _TimedResult(msgspec.Struct, frozen=True, eq=False):
    """A result whose `timing` is left out of comparisons, as no two runs would be equal."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        names = (name for name in self.__struct_fields__ if name != "timing")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Output(_TimedResult, frozen=True):
    """A whole reply, or what a stream has added since it was last read.

    `usage` counts the request so far. `finish_reason` is set on a stream's last output only,
    as is `stop_reason`: the entry of `stop` or `stop_token_ids` that ended the reply, or
    "repetition_detected". `reasoning` is the thought that came before `text`; `token_ids` and
    `logprobs` cover both.

    If they were asked for, a stream's first output has the prompt's ids and log-probabilities. The
    prompt's first token follows nothing, so it has a `logprob` of 0 and no `rank`.

    The first output also has the stream's `scaled_media`, `dropped_frames`, `ignored_fields` and
    `dropped_input`. The last has the reply's `timing`, which `==` does not compare.
    """

    text: str
    token_ids: list[int]
    usage: Usage
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprob] | None = None
    scaled_media: Sizes = {}
    dropped_frames: Mapping[str, int] = {}
    ignored_fields: Sequence[str] = ()
    dropped_input: Sequence[str] = ()
    timing: Timing | None = None


def join(outputs: Sequence[Output]) -> Output:
    """Return consecutive outputs of one stream as a single output."""
    if len(outputs) == 1:
        return outputs[0]
    logprobs = [logprob for output in outputs for logprob in output.logprobs or ()]
    return msgspec.structs.replace(
        outputs[0],
        text="".join(output.text for output in outputs),
        token_ids=[token for output in outputs for token in output.token_ids],
        usage=outputs[-1].usage,
        finish_reason=outputs[-1].finish_reason,
        logprobs=logprobs or None,
        stop_reason=outputs[-1].stop_reason,
        reasoning="".join(output.reasoning for output in outputs),
        timing=outputs[-1].timing,
    )


class Embedding(msgspec.Struct, frozen=True, eq=False):
    """An input as one vector. The last five fields are as a stream's."""

    vector: "NDArray[np.float32]"
    usage: Usage
    scaled_media: Sizes = {}
    dropped_frames: Mapping[str, int] = {}
    ignored_fields: Sequence[str] = ()
    dropped_input: Sequence[str] = ()
    timing: Timing | None = None


class Relevance(_TimedResult, frozen=True):
    """Says how well the document at `index` fits a query. `score` is the sigmoid of `logit`."""

    index: int
    score: float
    logit: float
    usage: Usage
    scaled_media: Sizes = {}
    dropped_frames: Mapping[str, int] = {}
    ignored_fields: Sequence[str] = ()
    dropped_input: Sequence[str] = ()
    timing: Timing | None = None


class RequestRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Describes an ended choice or input, without any of its content.

    A request's choices share its `request_id`. `outcome` is a finish reason, "invalid" or "error".
    The sampling parameters are those in effect, and are None if no reply was started.
    """

    request_id: str
    outcome: str
    usage: Usage
    timeline: Sequence[Interval]
    timing: Timing
    first_token_at: float | None = None  # This is on the timeline's clock.
    num_preemptions: int = 0
    adapter: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None


class Tokens(msgspec.Struct, frozen=True):
    """A prompt as the model gets it, and how many of its tokens each media part takes.

    `page_counts` has, for each media part, the pages in its file if that is a PDF or a TIFF.
    The last four fields are as a stream's.
    """

    token_ids: list[int]
    media_tokens: list[int]
    page_counts: list[int | None] = []
    scaled_media: Sizes = {}
    dropped_frames: Mapping[str, int] = {}
    ignored_fields: Sequence[str] = ()
    dropped_input: Sequence[str] = ()


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the loaded model, and how it runs."""

    folder: str
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    bos_token_id: int | None
    pad_token_id: int | None
    placeholder_token_ids: Mapping[Modality, int]  # It has each modality that the model takes.
    sampling: Mapping[str, float]  # These are the checkpoint's defaults.
    tool_call_format: ToolCallFormat | None  # It is None if the chat template takes no tools.
    device: str
    dtype: str
    kernels: str
    kv_cache_tokens: int
    # These are the markers of the tool call format that are special tokens.
    tool_call_tokens: Mapping[str, int] = {}
    thinks: bool = False  # It is true if the chat template has the markers of a thought.
    # This is set only if a GPU has no memory for the model's largest image.
    max_image_tokens: int | None = None


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of the engine. Fields that end in `_total` only ever grow."""

    requests_running: int = 0
    requests_waiting: int = 0
    kv_blocks_in_use: int = 0
    kv_blocks_cached: int = 0
    kv_blocks_capacity: int = 0
    media_jobs: int = 0
    media_bytes_held: int = 0
    media_cache_bytes: int = 0
    encoder_cache_bytes: int = 0
    prompt_tokens_total: int = 0
    cached_tokens_total: int = 0
    generated_tokens_total: int = 0
    preemptions_total: int = 0
    encoder_tiles_total: int = 0
    encoder_cache_hits_total: int = 0
    media_decodes_total: int = 0
    media_cache_hits_total: int = 0
    drafts_total: int = 0
    draft_tokens_total: int = 0
    accepted_tokens_total: int = 0
