"""Checks the kinds and the number of a request's media items. Any thread may use this module."""

from collections import Counter
from collections.abc import Iterable

from engine._api.errors import InvalidRequestError
from engine._api.settings import Modality, Settings
from engine._models.loader import Model


def check_media_limits(
    items: Iterable[tuple[Modality, str]], model: Model, settings: Settings
) -> None:
    """Raise for the first item that is refused. An item is its modality and its name in errors."""
    modalities = model.family.placeholders
    counts: Counter[Modality] = Counter()
    for modality, where in items:
        counts[modality] += 1
        if modality not in modalities:
            raise InvalidRequestError(f"this model does not take {modality} input", where)
        if settings.language_model_only:
            message = f"this engine takes no {modality} input, as language_model_only is set"
            raise InvalidRequestError(message, where)
        limit = settings.limit_mm_per_prompt.get(modality)
        if limit is not None and counts[modality] > limit:
            raise InvalidRequestError(f"a request may hold {limit} {modality} items", where)
        if counts.total() > settings.max_media_items:
            message = f"a request may hold {settings.max_media_items} media items"
            raise InvalidRequestError(message, where)
