"""Triton's KServe v2 protocol, with the tensors of TensorRT-LLM's llmapi backend."""

from frontends._triton.http import OPEN_PATHS, ROUTES
from frontends._triton.model import Model

__all__ = ["OPEN_PATHS", "ROUTES", "Model"]
