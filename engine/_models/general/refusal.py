"""How the general family says at start-up that it cannot serve a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine._api.errors import StartupError, summarise


def refusal(cause: str) -> StartupError:
    """Return the error for a model that cannot be served. `cause` is a clause about the model."""
    return StartupError(f"model: it cannot be served, as {cause}")


@contextmanager
def on_trial(what: str) -> Iterator[None]:
    """Turn a failure in the model's own code into a refusal that names `what` was tried.

    That code was written for another use than ours, and so can fail in any way.
    """
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        one_line = " ".join(summarise(error).split())
        raise refusal(f"{what} failed on trial: {one_line}") from error
