"""`foveal batch`: a file of requests in OpenAI's batch format, answered without a server."""

from frontends._commands.batch.run import run_batch

__all__ = ["run_batch"]
