"""Each image-text type of `transformers` as a tiny random checkpoint, served and compared."""

from bench.sweep.checkpoints import build
from bench.sweep.survey import run

__all__ = ["build", "run"]
