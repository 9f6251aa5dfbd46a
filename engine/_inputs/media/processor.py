"""Turns a fetched part into a plan: what its item costs, its hash, and how to make it.

It runs in a media worker. Planning reads only headers, and a plan's `make` does the decoding.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from PIL import Image

import media
from engine._api.encoded import Encoded, structure_of
from engine._api.errors import InvalidRequestError
from engine._api.settings import Modality, Settings, media_policy
from engine._inputs.chat.parts import Part
from engine._inputs.media.audio_planner import plan_audio, plan_audio_range, plan_sound_track
from engine._inputs.media.image_planner import ImagePlanner
from engine._inputs.media.options import MediaOptions
from engine._inputs.media.pages import DocumentPage
from engine._inputs.media.plan import EMBEDDINGS, MediaItem, MediaPlan, Recipe
from engine._inputs.media.sizing import SizeLimits
from engine._inputs.media.video_headers import VideoFile, VideoHeaders
from engine._inputs.media.video_planner import VideoPlanner
from engine._models.adapter_identity import towers_fingerprint
from engine._models.families.processors import Cost
from engine._models.loader import Model
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors


class MediaProcessor:
    """Plans items of any modality, and cuts their tensors into hashed tiles.

    `ceiling_kwargs` are the engine's own `mm_processor_kwargs`, whose size no request may exceed.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        ceiling_kwargs: Mapping[str, Any],
        max_image_tokens: int | None,
    ) -> None:
        self._model = model
        self._family = model.family
        self._scale_media_to_fit = settings.scale_media_to_fit
        self._ceiling_kwargs = ceiling_kwargs
        self._max_image_tokens = max_image_tokens or math.inf
        self._policy = media_policy(settings)
        self._jpeg_draft = settings.jpeg_draft
        self._video_headers = VideoHeaders(self._policy)

    def plan(
        self, part: Part, source: Any, options: MediaOptions, max_embeddings: float = math.inf
    ) -> MediaPlan:
        """Plan a part's file, a list of its frames' bytes, a page, or a caller's object.

        An image or a video of over `max_embeddings` is scaled down, as far as that goes. So is one
        whose tiles are larger than the tower has memory for.
        """
        if part.embedded:
            return self._plan_embeddings(source, options)
        plan = self._plan_within(part, source, options, max_embeddings)
        tower_limit = self._max_image_tokens * plan.cost.tiles
        if plan.scalable and plan.cost.tokens > tower_limit:
            return replace(self._plan_within(part, source, options, tower_limit), limited=True)
        return plan

    @property
    def _images(self) -> ImagePlanner:
        assert self._family.image is not None  # Parts of other modalities were refused.
        return ImagePlanner(self._family.image, self._policy, self._jpeg_draft)

    @property
    def _videos(self) -> VideoPlanner:
        assert self._family.video is not None  # Parts of other modalities were refused.
        return VideoPlanner(self._family.video, self._policy)

    def tiles(self, modality: Modality, tensors: Tensors, salt: str | None) -> list[Tile]:
        """Cut an item into tiles, each hashed by its own pixels, whichever item it came from."""
        tiles = self._family.processors[modality].split(tensors)
        largest = max((tile.tokens for tile in tiles), default=0)
        if modality != "audio" and largest > self._max_image_tokens:
            raise media.MediaError(
                f"an image of {largest} tokens is more than the {self._max_image_tokens} that this "
                "GPU has memory for; send a smaller one, or lower its size in mm_processor_kwargs"
            )
        return [replace(tile, mm_hash=self._hash(salt, dict(tile.tensors))) for tile in tiles]

    def _plan_within(
        self, part: Part, source: Any, options: MediaOptions, max_embeddings: float
    ) -> MediaPlan:
        has_fixed_size = part.modality == "audio" or part.modality in options.fixed_size
        scalable = self._scale_media_to_fit and not has_fixed_size
        requested = self._family.options(options.processor_kwargs, part.low_detail)
        ceiling = None
        if part.modality in options.capped:
            ceiling = self._family.options(self._ceiling_kwargs, part.low_detail)
        limits = SizeLimits(requested, ceiling, max_embeddings if scalable else math.inf)

        recipe = self._recipe(part, source, options, limits)
        if recipe.capped and not self._scale_media_to_fit:
            allowed = msgspec.json.encode(self._ceiling_kwargs).decode()
            raise media.MediaError(
                f"mm_processor_kwargs ask for a larger size than this server's own allow: {allowed}"
            )

        # The plan must not keep the recipe, whose content may be a copy of a caller's image.
        process = recipe.process

        def make(*rendered_page: Image.Image) -> MediaItem:
            processed = process(*rendered_page)
            tiles = self.tiles(part.modality, processed.tensors, options.salt)
            return self._item(part.modality, processed.text, processed.tensors, tiles)

        item_hash = self._hash(
            options.salt,
            part.modality,
            msgspec.to_builtins(ceiling if recipe.capped else requested),
            recipe.cost.size,
            recipe.cost.tokens,
            recipe.content,
        )
        return MediaPlan(
            item_hash=item_hash,
            cost=recipe.cost,
            scratch_bytes=recipe.scratch_bytes + recipe.cost.scratch,
            make=make,
            scalable=scalable,
            render_size=recipe.render_size,
            limited=recipe.capped,
            num_frames=recipe.num_frames,
        )

    def _recipe(self, part: Part, source: Any, options: MediaOptions, limits: SizeLimits) -> Recipe:
        if isinstance(source, DocumentPage) and source.is_pdf:
            return self._images.plan_pdf_page(source, limits)
        if part.modality == "image":
            return self._images.plan_image(source, limits, part.is_file)
        if part.is_sound_track:
            return self._sound_track_recipe(part, source, options)
        if part.modality == "audio":
            assert self._family.audio is not None  # Parts of other modalities were refused.
            if part.time_range is not None:
                return plan_audio_range(source, part.time_range, self._family.audio, self._policy)
            return plan_audio(source, self._family.audio, self._policy)
        if isinstance(source, VideoFile):
            header = self._video_headers.probe(source, options.salt)
            return self._videos.plan_file(source, header, limits, part, options.sampling)
        return self._videos.plan_frames(source, limits, part, options.sampling)

    def _sound_track_recipe(self, part: Part, source: Any, options: MediaOptions) -> Recipe:
        assert self._family.audio is not None  # Parts of other modalities were refused.
        if not isinstance(source, VideoFile):
            raise media.MediaError("a list of frames has no audio track; send an audio part")
        header = self._video_headers.probe(source, options.salt)
        return plan_sound_track(source, header, part.time_range, self._family.audio, self._policy)

    def _plan_embeddings(self, source: Encoded | bytes, options: MediaOptions) -> MediaPlan:
        """Plan an item that a caller has encoded already, and that so needs no tower."""
        salt = options.salt
        structure = structure_of(source)
        rows_per_tile = [num_rows for num_rows, _ in structure.tiles]
        total_rows = sum(rows_per_tile)
        width = self._family.embedding_width
        self._check_towers(structure.towers, options.tower_key)
        scheme = self._family.position_scheme
        has_wrong_grid = any(
            grid and scheme.num_tokens(grid) != num_rows for num_rows, grid in structure.tiles
        )
        if has_wrong_grid or not rows_per_tile:
            raise media.MediaError("the embeddings' grids do not fit their rows")
        if self._model.tokenizer.least_tokens(len(structure.text)) > self._model.info.max_model_len:
            raise media.MediaError("the embeddings' text does not fit the model's context")

        def make() -> MediaItem:
            embeddings = self._read_embeddings(source, (total_rows, width))
            split = embeddings.split(rows_per_tile)
            tiles = []
            for rows, (num_rows, grid) in zip(split, structure.tiles, strict=True):
                mm_hash = self._hash(salt, EMBEDDINGS, rows)
                tiles.append(Tile({EMBEDDINGS: rows}, num_rows, grid, mm_hash))
            return self._item(structure.modality, structure.text, {EMBEDDINGS: embeddings}, tiles)

        content = source.embeddings if isinstance(source, Encoded) else source
        return MediaPlan(
            item_hash=self._hash(salt, EMBEDDINGS, msgspec.to_builtins(structure), content),
            cost=Cost(tokens=total_rows, bytes=total_rows * width * 4),
            scratch_bytes=0,
            make=make,
        )

    def _check_towers(self, fingerprint: str, tower_key: str | None) -> None:
        """Refuse embeddings unless the towers that made them are the request's own."""
        if fingerprint == towers_fingerprint(self._model.fingerprint, tower_key):
            return
        if fingerprint == self._model.fingerprint:
            raise media.MediaError(
                "the embeddings were made without this adapter, which changes the encoder; "
                "encode the media with it"
            )
        raise media.MediaError("the embeddings were made by another model, or another adapter")

    def _read_embeddings(self, source: Encoded | bytes, shape: tuple[int, int]) -> torch.Tensor:
        """Return a float32 copy of a caller's embeddings, once their shape and range are right."""
        try:
            encoded = source if isinstance(source, Encoded) else Encoded.from_bytes(source)
        except InvalidRequestError as error:
            raise media.MediaError(str(error)) from None
        largest = self._model.largest_embedding
        embeddings = torch.as_tensor(encoded.embeddings)
        if embeddings.shape == shape and embeddings.is_floating_point():
            embeddings = embeddings.to("cpu", torch.float32, copy=True)
            if embeddings.abs().max() <= largest:  # This is false for NaN too.
                return embeddings
        raise media.MediaError(
            f"the embeddings must be finite floats of shape {shape}, up to {largest:g}"
        )

    def _item(
        self, modality: Modality, text: str, tensors: Tensors, tiles: list[Tile]
    ) -> MediaItem:
        num_tokens = len(self._model.tokenizer.encode(text))
        return MediaItem(
            modality=modality, text=text, tensors=tensors, tiles=tiles, num_tokens=num_tokens
        )

    def _hash(self, salt: str | None, *content: object) -> str:
        return media.content_hash((self._model.info.folder, salt, content))
