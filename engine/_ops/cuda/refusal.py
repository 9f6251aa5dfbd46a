"""The one message for a GPU that cannot run the Triton kernels."""

from engine._api.errors import StartupError


def cannot_run(cause: str, cure: str = "") -> StartupError:
    """Return the error that stops the start-up. `cure` is what would let the kernels run."""
    ways_out = "set device=cpu, or gpu_kernels=torch to use this GPU with torch's far slower ops"
    if cure:
        ways_out = f"{cure}, or else {ways_out}"
    return StartupError(f"device: {cause}; {ways_out}")
