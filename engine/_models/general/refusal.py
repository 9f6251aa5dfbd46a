"""How the general family says that it cannot serve a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine._api.errors import StartupError, summarise


def refusal(cause: str) -> StartupError:
    return StartupError(f"model: it cannot be served, as {cause}")


@contextmanager
def on_trial(what: str) -> Iterator[None]:
    """Code that was written for another use than ours can fail in any way."""
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        raise refusal(f"{what} failed on trial: {' '.join(summarise(error).split())}") from error
