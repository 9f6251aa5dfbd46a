"""The only errors that bad media raises, on any thread and in the PDF worker process."""


class MediaError(ValueError):
    """The caller's media is at fault. The message is one line, and is safe to send back."""


class MediaTooLarge(MediaError):
    """A download, file or data URI has more bytes than allowed, or a PDF needs more memory."""
