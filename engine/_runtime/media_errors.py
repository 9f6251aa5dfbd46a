"""Makes an error in a request's media name the part that caused it. It runs on the event loop."""

from collections.abc import Awaitable
from typing import TypeVar

import media
from engine._api.errors import InvalidRequestError, TooLargeError
from engine._inputs.chat.parts import Part

T = TypeVar("T")


async def naming_part(part: Part, work: Awaitable[T]) -> T:
    """Await the work, and turn a media error into an `InvalidRequestError` that names the part."""
    try:
        return await work
    except media.MediaError as error:
        kind = TooLargeError if isinstance(error, media.MediaTooLarge) else InvalidRequestError
        message = str(error)
    # Inside the handler, the new error would keep the old one, and through its frames the media.
    raise kind(message, part.where)
