"""Writes and reads the signature of a thinking block, wherever its reply or request is handled.

A signature proves nothing here. It carries reasoning that is not to be displayed, so that the model
sees that reasoning again when the client sends the block back.
"""

import pybase64

from engine import InvalidRequestError

_PREFIX = "foveal:"


def make_signature(hidden_reasoning: str) -> str:
    """Return a signature that carries this reasoning, which may be empty."""
    return _PREFIX + pybase64.b64encode_as_string(hidden_reasoning.encode())


def reasoning_in(signature: str, path: str) -> str:
    """Return the reasoning that a signature carries. Another server's signature carries none."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return pybase64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequestError("it is damaged; send it back unchanged", path) from None
