"""Each image-text type of `transformers` as a tiny random checkpoint, served and compared."""

from bench.suites.sweep.checkpoints import build
from bench.suites.sweep.survey import run

__all__ = ["build", "run"]
