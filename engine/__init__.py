"""Foveal's engine. Importing it does not import torch; entering an `Engine` does."""

from engine import _clash  # noqa: F401 (It comes first, as the rest imports `media`.)
from engine._api.encoded import Encoded
from engine._api.errors import (
    AdapterNotFoundError,
    ContextLengthError,
    DeadlineError,
    EngineDeadError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    TooLargeError,
    UnavailableError,
    checked,
    summarise,
)
from engine._api.fields import Unsupported, ignored_fields
from engine._api.kv_events import BlockRemoved, BlockStored
from engine._api.params import NgramBanParams, RepetitionDetectionParams, SamplingParams
from engine._api.preprocessed import Layout, MediaInputs, Placeholder, Preprocessed, RawPrompt
from engine._api.results import (
    Embedding,
    Logprob,
    ModelInfo,
    Output,
    Relevance,
    RequestRecord,
    Stats,
    Tokens,
    Usage,
)
from engine._api.settings import Settings
from engine._api.timing import Interval, Timing
from engine._inputs.chat.page_ranges import page_numbers
from engine._models.files import weight_files
from engine._models.ocr_layouts import convert_layout
from engine._offline.failure import Failure
from engine._offline.llm import LLM
from engine._runtime.engine import Engine
from engine._runtime.pools import usable_cores
from engine._runtime.recorder import Recorder
from engine._runtime.stream import Stream

__all__ = [
    "LLM",
    "AdapterNotFoundError",
    "BlockRemoved",
    "BlockStored",
    "ContextLengthError",
    "DeadlineError",
    "Embedding",
    "Encoded",
    "Engine",
    "EngineDeadError",
    "EngineError",
    "Failure",
    "Interval",
    "InvalidRequestError",
    "Layout",
    "Logprob",
    "MediaInputs",
    "ModelInfo",
    "NgramBanParams",
    "Output",
    "OverloadedError",
    "Placeholder",
    "Preprocessed",
    "RawPrompt",
    "Recorder",
    "Relevance",
    "RepetitionDetectionParams",
    "RequestRecord",
    "SamplingParams",
    "Settings",
    "StartupError",
    "Stats",
    "Stream",
    "Timing",
    "Tokens",
    "TooLargeError",
    "UnavailableError",
    "Unsupported",
    "Usage",
    "checked",
    "convert_layout",
    "ignored_fields",
    "page_numbers",
    "summarise",
    "usable_cores",
    "weight_files",
]
