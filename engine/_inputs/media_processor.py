"""Works out from a header what an item costs and how to make it. All of it runs in workers."""

import math
import struct
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

import media
from engine._api.encoded import Encoded, structure_of
from engine._api.errors import InvalidRequestError, StartupError, checked
from engine._api.preprocessed import Input
from engine._api.settings import Modality, Settings, media_policy
from engine._inputs.chat import Part
from engine._inputs.frame_sampling import PROCESSOR_KEYS, FrameSampling, read_sampling
from engine._inputs.pages import Page
from engine._inputs.size_ceiling import CostAt, exceeds, merged
from engine._models.families.processors import (
    AudioProcessor,
    Cost,
    ImageProcessor,
    Processed,
    VideoProcessor,
)
from engine._models.loader import Model
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors

EMBEDDINGS = "embeddings"  # a tile with a tensor of this name needs no tower
# What processors return. Some clients send these back as options, where they mean nothing.
_OUTPUT_KEYS = (
    "pixel_values",
    "pixel_values_videos",
    "pixel_attention_mask",
    "image_grid_thw",
    "video_grid_thw",
    "second_per_grid_ts",
)
# A JPEG keeps this many times what the tower sees. Not quite 2, as a quarter of the usual 24 MP
# photo is 1,000 pixels high, and a tile 512.
_DRAFT = 1.95
_PROCESSING = 15  # bytes for each pixel: Pillow's picture, and the processor's copies of it
_HUGE = 100_000_000  # pixels of any other picture that is halved first, to fit the usual budget
_MAX_STRIP = 16384  # pixels along a picture that is padded
Size = tuple[int, int]


class Options(msgspec.Struct, frozen=True):
    """A request's checked media options."""

    processor: Mapping[str, Any]
    sampling: FrameSampling
    salt: str | None
    sized: Collection[Modality]  # whose size the request itself has set
    capped: Collection[Modality] = ()  # whose size the engine bounds, and the request may change


class MediaItem(msgspec.Struct, frozen=True):
    """A preprocessed image, video or sound. The tiles are views of the tensors."""

    modality: Modality
    text: str
    tensors: Tensors
    tiles: list[Tile]
    tokens: int  # of its text: its embeddings, and the marks around them

    def size(self) -> int:
        return len(self.text) + sum(tensor.nbytes for tensor in self.tensors.values())


class MediaPlan(msgspec.Struct, frozen=True):
    key: str
    cost: Cost
    scratch: int  # bytes needed only while it is being made
    make: Callable[..., MediaItem]  # a PDF's page is given its picture, drawn at `drawn_at`
    scalable: bool = False
    drawn_at: Size | None = None
    limited: bool = False  # whether `max_image_tokens` or the engine's options scaled it down
    frames: int = 0  # that are sampled from a video file


class _Bounds(NamedTuple):
    """What decides an item's size. The first two are a family's options."""

    asked: Any
    ceiling: Any  # the engine's own, or None if the request cannot lift them
    most: float  # embeddings


class _Sized(NamedTuple):
    options: Any
    cost: Cost
    capped: bool  # whether the engine's options took the place of the request's


class _Inspected(NamedTuple):
    content: object  # identifies the item
    cost: Cost
    scratch: int
    process: Callable[..., Processed]
    frames: int = 0
    capped: bool = False


class MediaProcessor:
    def __init__(self, model: Model, settings: Settings, max_image_tokens: int | None) -> None:
        self._max_image_tokens = max_image_tokens or math.inf
        self._model = model
        self._family = model.family
        self._settings = settings
        self._policy = media_policy(settings)
        try:
            self._defaults = _given(settings.mm_processor_kwargs, "mm_processor_kwargs")
            media_io = _given(settings.media_io_kwargs, "media_io_kwargs")
            self._sampling = read_sampling(media_io, self._defaults, FrameSampling())
            self._ceiling = self.options(Input(None)).processor
        except InvalidRequestError as error:  # in the engine's own
            raise StartupError(str(error)) from None

    @property
    def _images(self) -> ImageProcessor:
        assert self._family.image is not None  # `check_items` has refused the part otherwise.
        return self._family.image

    @property
    def _videos(self) -> VideoProcessor:
        assert self._family.video is not None  # `check_items` has refused the part otherwise.
        return self._family.video

    @property
    def _audio_clips(self) -> AudioProcessor:
        assert self._family.audio is not None  # `check_items` has refused the part otherwise.
        return self._family.audio

    def options(self, request: Input) -> Options:
        """The request's options over the engine's."""
        own = _given(request.mm_processor_kwargs, "mm_processor_kwargs")
        others = (*_OUTPUT_KEYS, *PROCESSOR_KEYS)
        given = {name: v for name, v in merged(self._defaults, own).items() if name not in others}
        allowed = self._family.option_names
        if unknown := given.keys() - allowed:
            raise InvalidRequestError(
                f"{min(unknown)[:40]!r} is not allowed; this model takes "
                f"{', '.join(allowed) or 'no options'}",
                "mm_processor_kwargs",
            )
        if given:
            self._family.options(given, low_detail=False)
        media_io = _given(request.media_io_kwargs, "media_io_kwargs")
        sampling = read_sampling(media_io, own, self._sampling)
        sized = [
            modality
            for modality, processor in self._family.processors.items()
            if own.keys() & processor.size_options()
        ]
        capped = [
            each
            for each in self._family.placeholders
            if own.keys() & allowed and self._defaults.keys() & self._family.ceiling_options()
        ]
        return Options(given, sampling, salt_of(request), sized, capped)

    def plan(self, part: Part, source: Any, options: Options, most: float = math.inf) -> MediaPlan:
        """`source` is the part's bytes, a list of its frames', a page, or a caller's object.

        A picture or video of over `most` embeddings is scaled down, as far as that goes. So is one
        whose tiles are larger than the tower has memory for.
        """
        plan = self._plan(part, source, options, most)
        limit = self._max_image_tokens * plan.cost.tiles
        if plan.scalable and plan.cost.tokens > limit:
            return replace(self._plan(part, source, options, limit), limited=True)
        return plan

    def _plan(self, part: Part, source: Any, options: Options, most: float) -> MediaPlan:
        if part.embedded:
            return self._embedded(source, options.salt)
        chosen = self._family.options(options.processor, part.low_detail)
        fixed = part.modality == "audio" or part.modality in options.sized
        scalable = self._settings.scale_media_to_fit and not fixed
        ceiling = None
        if part.modality in options.capped:
            ceiling = self._family.options(self._ceiling, part.low_detail)
        bounds = _Bounds(chosen, ceiling, most if scalable else math.inf)
        drawn_at = None
        if isinstance(source, Page) and isinstance(source.file, bytes):
            drawn_at, plan = self._pdf_page(source, bounds)
        elif part.modality == "image":
            plan = self._image(source, bounds, part.is_file)
        elif part.modality == "audio":
            plan = self._audio(source)
        elif isinstance(source, bytes):
            plan = self._video(source, bounds, part, options.sampling)
        else:
            plan = self._frames(source, bounds, part, options.sampling)
        content, cost, scratch, process, frames, capped = plan
        if capped and not self._settings.scale_media_to_fit:
            limit = msgspec.json.encode(self._ceiling).decode()
            raise media.MediaError(
                f"mm_processor_kwargs ask for a larger size than this server's own allow: {limit}"
            )

        def make(*drawn: Image.Image) -> MediaItem:
            done = process(*drawn)
            tiles = self.tiles(part.modality, done.tensors, options.salt)
            return self._item(part.modality, done.text, done.tensors, tiles)

        key = self._key(
            options.salt,
            part.modality,
            msgspec.to_builtins(ceiling if capped else chosen),
            cost.size,
            cost.tokens,
            content,
        )
        return MediaPlan(
            key, cost, scratch + cost.scratch, make, scalable, drawn_at, capped, frames
        )

    def tiles(self, modality: Modality, tensors: Tensors, salt: str | None) -> list[Tile]:
        """Each is keyed by its own pixels, whichever item it came from."""
        tiles = self._family.processors[modality].split(tensors)
        largest = max((tile.tokens for tile in tiles), default=0)
        if modality != "audio" and largest > self._max_image_tokens:
            raise media.MediaError(
                f"an image of {largest} tokens is more than the {self._max_image_tokens} that this "
                "GPU has memory for; send a smaller one, or lower its size in mm_processor_kwargs"
            )
        return [replace(tile, mm_hash=self._key(salt, dict(tile.tensors))) for tile in tiles]

    def _embedded(self, source: Encoded | bytes, salt: str | None) -> MediaPlan:
        structure = structure_of(source)
        counts = [count for count, _ in structure.tiles]
        shape = (sum(counts), self._family.embedding_width)
        if structure.towers != self._model.fingerprint:
            raise media.MediaError("the embeddings were made by another model")
        if not counts or any(g and g.height * g.width != n for n, g in structure.tiles):
            raise media.MediaError("the embeddings' grids do not fit their rows")
        if self._model.tokenizer.least_tokens(len(structure.text)) > self._model.info.max_model_len:
            raise media.MediaError("the embeddings' text does not fit the model's context")

        largest = self._model.largest_embedding

        def make() -> MediaItem:
            try:
                given = source if isinstance(source, Encoded) else Encoded.from_bytes(source)
            except InvalidRequestError as error:
                raise media.MediaError(str(error)) from None
            rows = torch.as_tensor(given.embeddings)
            if rows.shape == shape and rows.is_floating_point():
                rows = rows.to("cpu", torch.float32, copy=True)
            if rows.shape != shape or not (
                rows.is_floating_point() and rows.abs().max() <= largest
            ):
                raise media.MediaError(
                    f"the embeddings must be finite floats of shape {shape}, up to {largest:g}"
                )
            tiles = [
                Tile({EMBEDDINGS: piece}, count, grid, self._key(salt, EMBEDDINGS, piece))
                for piece, (count, grid) in zip(rows.split(counts), structure.tiles, strict=True)
            ]
            return self._item(structure.modality, structure.text, {EMBEDDINGS: rows}, tiles)

        content = source.embeddings if isinstance(source, Encoded) else source
        key = self._key(salt, EMBEDDINGS, msgspec.to_builtins(structure), content)
        return MediaPlan(key, Cost(shape[0], shape[0] * shape[1] * 4), 0, make)

    def _item(
        self, modality: Modality, text: str, tensors: Tensors, tiles: list[Tile]
    ) -> MediaItem:
        return MediaItem(modality, text, tensors, tiles, len(self._model.tokenizer.encode(text)))

    def _key(self, salt: str | None, *content: object) -> str:
        return media.content_hash((self._model.info.folder, salt, content))

    def _within(self, bounds: _Bounds, width: int, height: int, frames: int = 0) -> _Sized:
        """Return the options for an image, or with `frames` a video, and what it then costs."""

        def video_cost(width: int, height: int, options: Any) -> Cost:
            return self._videos.cost(width, height, frames, options)

        cost_at: CostAt = video_cost if frames else self._images.cost
        capped = bounds.ceiling is not None and exceeds(
            cost_at, width, height, bounds.asked, bounds.ceiling
        )
        options = bounds.ceiling if capped else bounds.asked
        cost = cost_at(width, height, options)
        while cost.tokens > bounds.most:
            if frames:
                smaller = self._videos.smaller(options, cost, frames)
            else:
                smaller = self._images.smaller(options, cost)
            if not smaller:
                break
            options = smaller
            cost = cost_at(width, height, options)
        return _Sized(options, cost, capped)

    def _pdf_page(self, page: Page, bounds: _Bounds) -> tuple[Size, _Inspected]:
        """It is drawn at the size that the tower sees, so the processor has nothing to resample."""
        _, (width, height) = _thickened(*page.natural_size(), self._images.max_ratio)
        options, cost, capped = self._within(bounds, width, height)
        size = cost.size
        if self._images.pads:
            scale = min(size[0] / width, size[1] / height)
            size = max(1, round(width * scale)), max(1, round(height * scale))
        _, size = _thickened(*size, self._images.max_ratio)
        # At that size its sides may round otherwise, so the ceiling is checked again.
        options, cost, again = self._within(_Bounds(options, bounds.ceiling, math.inf), *size)
        process = partial(self._images.process, options=options)
        scratch = _PROCESSING * size[0] * size[1]
        content = (page.digest, page.number, size)
        return size, _Inspected(content, cost, scratch, process, capped=capped or again)

    def _image(self, source: Any, bounds: _Bounds, is_file: bool) -> _Inspected:
        content = (source.digest, source.number) if isinstance(source, Page) else None
        source = source.file if isinstance(source, Page) else source
        try:
            header = media.probe_image(source, policy=self._policy)
        except media.MediaError as error:
            expected = "expected a PDF or an image" if is_file else "expected an image"
            raise type(error)(str(error).replace("expected an image", expected)) from None
        inner, outer = _thickened(header.width, header.height, self._images.max_ratio)
        options, cost, capped = self._within(bounds, *outer)
        at_least = (
            (int(_DRAFT * cost.size[0]), int(_DRAFT * cost.size[1]))
            if self._settings.jpeg_draft and inner == outer
            else None
        )

        pixels, factor = _decoded_pixels(source, header, at_least, self._policy), 1
        if at_least and pixels > max(_HUGE, 4 * cost.size[0] * cost.size[1]):
            factor = 2

        def process() -> Processed:
            image = media.decode_image(source, at_least=at_least, policy=self._policy)
            if factor > 1:
                image = image.reduce(factor)
            if inner != outer:
                strip, image = image.resize(inner), Image.new("RGB", outer, "white")
                image.paste(strip, ((outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2))
            media.check_cancelled()
            return self._images.process(image, options)

        scratch = _PROCESSING * pixels // factor**2 + 4 * pixels * (factor > 1)
        scratch = max(header.peak_bytes, scratch)
        identity = (content or _hashable(source), at_least)
        return _Inspected(identity, cost, scratch, process, capped=capped)

    def _audio(self, source: Any) -> _Inspected:
        data = source if isinstance(source, bytes) else _wav(source)
        seconds, rate = (
            media.probe_audio(data, policy=self._policy).duration,
            self._audio_clips.sample_rate,
        )

        def process() -> Processed:
            sound = media.decode_audio(data, rate, policy=self._policy)
            return self._audio_clips.process(sound.samples)

        return _Inspected(data, self._audio_clips.cost(seconds), int(seconds * rate) * 8, process)

    def _video(
        self, data: bytes, bounds: _Bounds, part: Part, sampling: FrameSampling
    ) -> _Inspected:
        header = media.probe_video(data, policy=self._policy)
        indices = sampling.of_file(header, part.fps, part.number, self._videos.default_frames)
        most = bounds.most
        while True:
            shape = (header.width, header.height, len(indices))
            options, cost, capped = self._within(bounds, *shape)
            if cost.tokens <= most or len(indices) == 1 or part.fps or not sampling.inherited:
                break
            # Its frames are as small as they get, and the caller has not said how many it wants.
            count = max(1, int(len(indices) * most / cost.tokens))
            indices = media.sample_indices(header, num_frames=count)

        def process() -> Processed:
            each = self._videos.frame_processor(*shape, options)
            video = media.decode_video(data, header, indices, each=each, policy=self._policy)
            return self._videos.process(video, options)

        scratch = header.peak_bytes + _PROCESSING * header.width * header.height + cost.bytes
        return _Inspected((data, indices), cost, scratch, process, len(indices), capped)

    def _frames(
        self, source: Any, bounds: _Bounds, part: Part, sampling: FrameSampling
    ) -> _Inspected:
        """Frames that the caller has sampled already."""
        frames = source.frames if isinstance(source, media.Video) else source
        if not (isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4):
            raise media.MediaError("a video is a URL, a path, bytes, or a sequence of frames")
        headers = [self._probe_frame(frame, index) for index, frame in enumerate(frames)]
        sizes = {(header.width, header.height) for header in headers}
        if len(sizes) != 1:
            raise media.MediaError("a video needs at least one frame, and all of one size")
        (width, height), total = sizes.pop(), len(frames)
        if isinstance(source, media.Video):
            clip = replace(source, frames=np.empty(0))
            if len(clip.timestamps) != total:
                raise media.MediaError("a video needs one timestamp for each frame")
        else:
            fps, used = sampling.of_frames(
                total, part.fps, part.number, self._videos.default_frames
            )
            frames, times = [frames[index] for index in used], tuple(index / fps for index in used)
            clip = media.Video(np.empty(0), times, tuple(used), fps, total / fps, total)
        count = len(frames)
        options, cost, capped = self._within(bounds, width, height, count)

        def process() -> Processed:
            each = self._videos.frame_processor(width, height, count, options)
            pictures = (media.decode_image(frame, policy=self._policy) for frame in frames)
            stack = np.stack([each(np.asarray(picture)) for picture in pictures])
            return self._videos.process(replace(clip, frames=stack), options)

        scratch = (
            cost.bytes + max(each.peak_bytes for each in headers) + _PROCESSING * width * height
        )
        content = (clip, [_hashable(frame) for frame in frames])
        return _Inspected(content, cost, scratch, process, capped=capped)

    def _probe_frame(self, frame: Any, index: int) -> media.ImageHeader:
        try:
            if isinstance(frame, bytes) and len(media.tiff_pages(frame)) > 1:
                raise media.MediaError("expected one picture, but the TIFF has several pages")
            return media.probe_image(frame, policy=self._policy)
        except media.MediaError as error:
            raise type(error)(f"frame {index}: {error}") from None


def salt_of(request: Input) -> str | None:
    """Return what separates the request from others in every cache: its salt and its tenant."""
    expected = Annotated[str, msgspec.Meta(max_length=1024)] | None
    salt: str | None = checked(request.cache_salt, expected, "cache_salt")
    if request.tenant is None:
        return salt
    return media.content_hash((request.tenant, salt))


def _given(options: object, param: str) -> dict[str, Any]:
    """A null stands for an option left out, in the options and in their groups."""

    def present(group: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in group.items() if value is not None}

    given = present(checked(options, dict[str, Any] | None, param) or {})
    return {name: present(v) if isinstance(v, Mapping) else v for name, v in given.items()}


def _wav(source: Any) -> bytes:
    """A Python caller's samples as a file, so that they are checked and resampled as files are."""
    try:
        samples, rate = (
            msgspec.structs.astuple(source) if isinstance(source, media.Audio) else source
        )
        samples = np.asarray(samples)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise ValueError
        data = samples.astype("<f4").tobytes()
        fields = (b"WAVEfmt ", 16, 3, 1, rate, 4 * rate, 4, 32, b"data", len(data))
        return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 36 + len(data), *fields) + data
    except (TypeError, ValueError, struct.error):
        message = "a sound is a URL, a path, bytes, or a pair of mono float samples and their rate"
        raise media.MediaError(message) from None


def _thickened(width: int, height: int, ratio: int | None) -> tuple[Size, Size]:
    """A picture's size and that of its white page, which differ if it is too thin for the model."""
    if ratio is None or max(width, height) <= ratio * min(width, height):
        return (width, height), (width, height)
    long = min(max(width, height), _MAX_STRIP)
    inner, outer = (
        (long, max(1, long * min(width, height) // max(width, height))),
        (long, long // ratio + 1),
    )
    return (inner, outer) if width > height else (inner[::-1], outer[::-1])


def _decoded_pixels(
    source: Any, header: media.ImageHeader, at_least: Size | None, policy: media.Policy
) -> int:
    """Fewer than the header's, if it is a JPEG that will be decoded at a reduced scale."""
    pixels = header.width * header.height
    if not (isinstance(source, bytes) and source.startswith(b"\xff\xd8")):
        return pixels
    spare = 1 if pixels <= policy.max_pixels else 2
    if at_least:
        spare = max(spare, min(header.width // at_least[0], header.height // at_least[1]))
    return pixels // max(scale for scale in (1, 2, 4, 8) if scale <= spare) ** 2


def _hashable(source: Any) -> object:
    return np.asarray(source) if hasattr(source, "__array__") else source
