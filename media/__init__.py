"""Load, decode and hash images, documents, video and audio without blocking the event loop.

`Loader` and `ByteBudget` belong to the event loop. The functions that probe, decode and hash are
blocking, and are meant to run on the threads of a `Pool`.
"""

from media._budget import ByteBudget, Reservation
from media._decoders.audio import AudioHeader, decode_audio, probe_audio
from media._decoders.audio_ranges import decode_audio_range, decode_sound_track, probe_audio_range
from media._decoders.container import has_only_audio
from media._decoders.decoded import Audio, Video
from media._decoders.formats import is_pdf, stored_type
from media._decoders.frame_sampling import sample_indices
from media._decoders.image import ImageHeader, decode_image, probe_image
from media._decoders.pdf import PdfRenderer
from media._decoders.pdf_layout import PdfField, PdfLayout, PdfLink, PdfWord
from media._decoders.tiff_pages import TiffPage, tiff_pages
from media._decoders.video import decode_video, decode_video_at, probe_video
from media._decoders.video_index import VideoHeader
from media._errors import MediaError, MediaTooLarge
from media._hashing import content_hash
from media._local_file import LocalFile
from media._loop import loop_caller
from media._policy import Policy
from media._pool import Pool, check_cancelled
from media._sources.loader import Loader

__all__ = [
    "Audio",
    "AudioHeader",
    "ByteBudget",
    "ImageHeader",
    "Loader",
    "LocalFile",
    "MediaError",
    "MediaTooLarge",
    "PdfField",
    "PdfLayout",
    "PdfLink",
    "PdfRenderer",
    "PdfWord",
    "Policy",
    "Pool",
    "Reservation",
    "TiffPage",
    "Video",
    "VideoHeader",
    "check_cancelled",
    "content_hash",
    "decode_audio",
    "decode_audio_range",
    "decode_image",
    "decode_sound_track",
    "decode_video",
    "decode_video_at",
    "has_only_audio",
    "is_pdf",
    "loop_caller",
    "probe_audio",
    "probe_audio_range",
    "probe_image",
    "probe_video",
    "sample_indices",
    "stored_type",
    "tiff_pages",
]
