"""This package serves `vllm.grpc.engine.VllmEngine`, which the SMG gateway calls on a worker."""
