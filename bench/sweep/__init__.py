"""Each image-text type of `transformers` as a tiny random checkpoint, served and compared."""

from bench.sweep.checkpoints import build

__all__ = ["build"]
