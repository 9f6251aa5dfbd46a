"""The worker service that the SMG gateway calls, `vllm.grpc.engine.VllmEngine`."""

from frontends._smg.service import Smg

__all__ = ["Smg"]
