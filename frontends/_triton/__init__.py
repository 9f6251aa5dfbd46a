"""Triton's KServe v2 protocol, with the tensors of TensorRT-LLM's llmapi backend."""
