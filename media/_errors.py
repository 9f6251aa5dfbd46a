"""The only errors that bad media input raises."""


class MediaError(ValueError):
    """A caller's mistake. The message is one line and is safe to send back to the caller."""


class MediaTooLarge(MediaError):
    """A download, file or data URI has more bytes than allowed, or a PDF needs more memory."""
