"""This package serves Triton's KServe v2 protocol, with TensorRT-LLM's llmapi tensors."""
