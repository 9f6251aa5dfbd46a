"""The worker service that the SMG gateway calls, `vllm.grpc.engine.VllmEngine`."""
