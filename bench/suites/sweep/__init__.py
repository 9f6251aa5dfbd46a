"""Compares Foveal with `transformers` on a tiny random checkpoint of each image-text type."""

from bench.suites.sweep.survey import run

__all__ = ["run"]
