"""Foveal's engine. Importing it does not import torch; entering an `Engine` does."""

from engine._encoded import Encoded
from engine._engine import Engine
from engine._errors import (
    DeadlineError,
    EngineDeadError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    TooLargeError,
    UnavailableError,
    summarise,
)
from engine._params import SamplingParams
from engine._preprocessed import Layout, MediaInputs, Placeholder, Preprocessed, RawPrompt
from engine._results import Logprob, ModelInfo, Output, Stats, Tokens, Usage
from engine._settings import Settings
from engine._stream import Stream

__all__ = [
    "DeadlineError",
    "Encoded",
    "Engine",
    "EngineDeadError",
    "EngineError",
    "InvalidRequestError",
    "Layout",
    "Logprob",
    "MediaInputs",
    "ModelInfo",
    "Output",
    "OverloadedError",
    "Placeholder",
    "Preprocessed",
    "RawPrompt",
    "SamplingParams",
    "Settings",
    "StartupError",
    "Stats",
    "Stream",
    "Tokens",
    "TooLargeError",
    "UnavailableError",
    "Usage",
    "summarise",
]
