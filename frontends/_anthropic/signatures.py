"""A thought's signature proves nothing here. It carries a thought that is not to be displayed."""

import pybase64

from engine import InvalidRequestError

_OURS = "foveal:"


def sign(hidden: str) -> str:
    return _OURS + pybase64.b64encode_as_string(hidden.encode())


def hidden_in(signature: str, where: str) -> str:
    """Nothing, if another server has signed."""
    if not signature.startswith(_OURS):
        return ""
    try:
        return pybase64.b64decode(signature.removeprefix(_OURS), validate=True).decode()
    except ValueError:
        raise InvalidRequestError("it is damaged; send it back unchanged", where) from None
