"""Finds out what a model does around its text model, by trying it on two pictures.

Whatever it finds that the engine would not carry is a refusal.
"""

import inspect
from collections.abc import Mapping
from itertools import product
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.encoded import Grid
from engine._models.families.llama import FULL, SLIDING
from engine._models.general.traced_forward import Front
from engine._models.general.hf_processor import Pictures
from engine._models.general.refusal import refusal

DEEPSTACK = {"deepstack_visual_embeds", "visual_pos_masks"}  # as our layers carry it
_CARRIED = {"inputs_embeds", "position_ids", "attention_mask", "cache_position"}
_CAUSES = {
    "cross": "attends across to the pictures",
    "encoder": "attends across to the pictures",
    "per_layer": "has inputs of its own in each layer",
}


class Findings(msgspec.Struct, frozen=True):
    token: int  # whose places the embeddings take
    places: Tensor  # that token, and any others around it that have embeddings of the tower's too
    deep: str  # the argument, if any, with further embeddings for deeper layers
    depths: range | tuple[int, ...]  # their places in that list, or keys in that dict
    labels: dict[str, Tensor]  # arguments that sort the tokens, each as a table by the token's id
    axes: int  # of the positions: 1, or for M-RoPE 3, or 4 with the text's own in front
    bidirectional: frozenset[str]  # the types of layer in which a picture's tokens see one another


def grid_of(model: Any, tensors: Mapping[str, Tensor], token: int) -> Grid:
    """Of a picture in a model with M-RoPE. Safe from any thread."""
    taken = inspect.signature(model.base_model.get_rope_index).parameters
    positions, _ = model.base_model.get_rope_index(**{n: tensors[n] for n in taken if n in tensors})
    own = positions[-2:, 0, tensors["input_ids"][0] == token]
    return Grid(*(own.amax(1) - own.amin(1) + 1).long().tolist())


def survey(front: Front, pictures: Pictures, model: Any) -> Findings:
    given, ids = front(pictures.pair), pictures.pair["input_ids"][0]
    more = _further_arguments(given)
    if given.get("inputs_embeds") is None:
        raise refusal("its text model takes in the pictures itself")
    if len(embeddings := given["inputs_embeds"][0]) != len(ids):
        raise refusal("its pictures have no places of their own among the tokens")
    rows = model.get_input_embeddings().num_embeddings
    replaced = front.replaced(ids, embeddings).cpu()
    if not replaced.any() or not replaced.equal(torch.isin(ids, places := ids[replaced].unique())):
        raise refusal("its pictures do not take the places of their own tokens")
    token = int(ids[replaced].mode().values)
    if len(places) > 1:  # a larger picture may have more kinds
        if not (own := pictures.own_tokens()) >= set(places.tolist()):
            raise refusal("it changes the embeddings of the text around a picture")
        replaced = torch.isin(ids, places := torch.tensor(sorted(own)))
    window = getattr(model.config.get_text_config(), "sliding_window", None)

    deep, labels = "", {}
    depths: range | tuple[int, ...] = ()
    for name, value in more.items():
        if not deep and (keys := _depths(value, embeddings[replaced].shape)) is not None:
            deep, depths = name, keys
        elif (table := _table(value, ids, rows)) is not None:
            labels[name] = table
        else:
            raise refusal(f"its text model takes more than embeddings ({name})")

    masks = given.get("attention_mask")
    masks = masks if isinstance(masks, dict) else dict.fromkeys((FULL, SLIDING), masks)
    bidirectional = {
        name
        for name, mask in masks.items()
        if _is_bidirectional(mask, replaced, window if name == SLIDING else None)
    }
    positions = given.get("position_ids")
    axes = len(positions) if positions is not None and positions.ndim == 3 else 1
    if positions is not None:
        grids = [grid_of(model, each.tensors, token) for each in pictures.singles if axes > 1]
        expected = torch.cat([torch.arange(len(ids))[None], _positions(replaced, grids)])[-axes:]
        if not positions.cpu().reshape(axes, -1).double().equal(expected.double()):
            raise refusal("its positions are neither the tokens' own nor rows and columns")
    return Findings(token, places, deep, depths, labels, axes, frozenset(bidirectional))


def survey_text(front: Front, ids: Tensor, model: Any) -> Findings:
    """Return the findings for a model that is given no pictures. `ids` is [1, tokens] of words."""
    given = front({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    given.pop("input_ids", None)
    embeddings = given.get("inputs_embeds")
    if embeddings is not None and front.replaced(ids[0], embeddings[0]).any():
        raise refusal("it changes the embeddings of the text")
    labels = {}
    for name, value in _further_arguments(given).items():
        table = _table(value, ids[0], model.get_input_embeddings().num_embeddings)
        if table is None:
            raise refusal(f"its text model takes more than embeddings ({name})")
        labels[name] = table
    positions = given.get("position_ids")
    axes = 1
    if positions is not None:
        if not (positions.cpu() == torch.arange(ids.shape[1])).all():
            raise refusal("its positions are not the tokens' own")
        if positions.ndim == 3:
            axes = len(positions)
    return Findings(
        token=0,
        places=ids.new_empty(0),
        deep="",
        depths=(),
        labels=labels,
        axes=axes,
        bidirectional=frozenset(),
    )


def _further_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's arguments that a step does not carry by itself."""
    more = {
        name: value
        for name, value in given.items()
        if name not in _CARRIED and isinstance(value, Tensor | list | tuple | dict)
    }
    for name, word in product(more, _CAUSES):
        if word in name:
            raise refusal(f"its text model {_CAUSES[word]}")
    return more


def _depths(value: Any, shape: torch.Size) -> range | tuple[int, ...] | None:
    """The keys of a list or a dict of tensors that each have a row for each place of a picture."""
    if isinstance(value, Tensor):
        return None
    keys = tuple(value) if isinstance(value, dict) else range(len(value))
    return keys if all(getattr(value[key], "shape", None) == shape for key in keys) else None


def _table(value: Any, ids: Tensor, rows: int) -> Tensor | None:
    """If it is a label for each token that follows from the id, and is 0 for the words."""
    if not isinstance(value, Tensor) or value.is_floating_point() or value.numel() != len(ids):
        return None
    labels = value[0].cpu()
    table = labels.new_zeros(max(rows, int(ids.max()) + 1), *labels.shape[1:])
    table[ids] = labels
    return table if table[ids].equal(labels) and not labels[-1].any() else None


def _is_bidirectional(mask: Any, replaced: Tensor, window: int | None) -> bool:
    if mask is None or mask.ndim < 4:
        return False
    visible = (mask if mask.dtype is torch.bool else mask == 0)[0, 0].cpu()
    if not (ahead := visible.triu(1)).any():
        return False
    runs = (~replaced).cumsum(0)
    within = replaced & replaced[:, None] & (runs == runs[:, None])
    if not ahead.equal(within.triu(1)):
        raise refusal("more than a picture's own tokens attend both ways")
    if len(runs[replaced].unique()) != 2 or (window and visible.tril(-window).any()):
        raise refusal("a picture attends both ways, in pieces or past the window")
    return True


def _positions(replaced: Tensor, grids: list[Grid]) -> Tensor:
    """As a sequence gives them: [3, tokens]."""
    pieces, following, left = [], 0, list(grids)
    for is_picture, count in zip(*replaced.unique_consecutive(return_counts=True), strict=True):
        places = torch.arange(int(count)).repeat(3, 1)
        if is_picture and left and (grid := left.pop(0)).height * grid.width == count:
            places = torch.cartesian_prod(*map(torch.arange, (1, grid.height, grid.width))).T
        pieces.append(places + following)
        following += int(places.max()) + 1
    return torch.cat(pieces, dim=1)


def logit_scales(front: Front, ids: Tensor, vocabulary: int) -> tuple[float, float]:
    """Their factor and their soft cap. A model with a tower may ignore its text config's."""
    products = torch.linspace(-40, 40, vocabulary)
    products[:2] = torch.tensor([2.0**-12, 2.0**24])
    logits = front.logits(ids, products).float()
    if logits.shape == products.shape:
        scale = float(logits[0] / products[0])
        cap = float(logits[1]) if logits[1] < scale * products[1] / 2 else 0
        expected = (products * scale / cap).tanh() * cap if cap else products * scale
        if torch.allclose(logits, expected, rtol=1e-5, atol=1e-5):
            return scale, cap
    raise refusal("it changes its logits by more than a factor and a soft cap")
