"""OpenEngine's `Inference` and `Control` services, which Dynamo calls."""

from frontends._openengine.service import OpenEngine

__all__ = ["OpenEngine"]
