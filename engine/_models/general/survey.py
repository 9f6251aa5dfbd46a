"""Finds out what a model does around its text model, by trying it on a prompt with two images.

Whatever it finds that the engine would not reproduce is a refusal. It runs at start-up.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._models.families.llama import FULL, SLIDING
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.positions import find_position_scheme, num_axes
from engine._models.general.refusal import refusal
from engine._models.general.traced_forward import TracedForward
from engine._models.step import PositionScheme

# Our layers reproduce deepstack where a text model takes it through these arguments.
DEEPSTACK_ARGUMENTS = {"deepstack_visual_embeds", "visual_pos_masks"}
_STANDARD_ARGUMENTS = {"inputs_embeds", "position_ids", "attention_mask", "cache_position"}
# An argument with one of these words in its name is a refusal, for the cause beside it.
_REFUSED_ARGUMENTS = {
    "cross": "uses cross-attention to the images",
    "encoder": "uses cross-attention to the images",
    "per_layer": "has inputs of its own in each layer",
}

_DeepstackKeys = range | tuple[int, ...]


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    """What a model gives its text model, beside the embeddings of the text."""

    image_token: int  # An image's embeddings take the positions of this token.
    image_tokens: Tensor  # These are that token, and any others that get the tower's embeddings.
    deepstack_argument: str = ""  # This argument, if any, has embeddings for deeper layers.
    deepstack_keys: _DeepstackKeys = ()  # They are a range for a list, and a tuple for a dict.
    token_labels: dict[str, Tensor]  # Each argument that labels the tokens has a table by token id.
    position_axes: int  # There is 1, or a scheme's 3, or 4 with the tokens' indices in front.
    position_scheme: PositionScheme = PositionScheme.MROPE
    # In layers of these types, an image's tokens all attend to one another.
    bidirectional_layers: frozenset[str] = frozenset()


def survey(forward: TracedForward, hf: HfProcessor, model: Any) -> Findings:
    """Return the findings for a model that is given images."""
    ids = hf.two_image_inputs["input_ids"][0]
    arguments = forward(hf.two_image_inputs)
    extra_arguments = _extra_arguments(arguments)
    if arguments.get("inputs_embeds") is None:
        raise refusal("its text model takes in the images itself")
    embeddings = arguments["inputs_embeds"][0]
    if len(embeddings) != len(ids):
        raise refusal("its images have no places of their own among the tokens")

    image_token, image_tokens = _find_image_tokens(ids, forward.replaced_rows(ids, embeddings), hf)
    is_image = torch.isin(ids, image_tokens)

    deepstack_argument = ""
    deepstack_keys: _DeepstackKeys = ()
    token_labels = {}
    for name, value in extra_arguments.items():
        keys = _deepstack_keys(value, embeddings[is_image].shape)
        if keys is not None and not deepstack_argument:
            deepstack_argument = name
            deepstack_keys = keys
        else:
            token_labels[name] = _label_table(name, value, ids, model)

    bidirectional_layers = _bidirectional_layers(arguments.get("attention_mask"), is_image, model)
    positions = arguments.get("position_ids")
    return Findings(
        image_token=image_token,
        image_tokens=image_tokens,
        deepstack_argument=deepstack_argument,
        deepstack_keys=deepstack_keys,
        token_labels=token_labels,
        position_axes=num_axes(positions),
        position_scheme=find_position_scheme(positions, is_image, image_token, hf, model),
        bidirectional_layers=bidirectional_layers,
    )


def survey_text(forward: TracedForward, ids: Tensor, model: Any) -> Findings:
    """Return the findings for a model that is given no images. `ids` is [1, tokens] of text."""
    arguments = forward({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    arguments.pop("input_ids", None)
    embeddings = arguments.get("inputs_embeds")
    if embeddings is not None and forward.replaced_rows(ids[0], embeddings[0]).any():
        raise refusal("it changes the embeddings of the text")
    token_labels = {
        name: _label_table(name, value, ids[0], model)
        for name, value in _extra_arguments(arguments).items()
    }
    positions = arguments.get("position_ids")
    if positions is not None and not (positions.cpu() == torch.arange(ids.shape[1])).all():
        raise refusal("its positions are not token indices")
    return Findings(
        image_token=0,
        image_tokens=ids.new_empty(0),
        token_labels=token_labels,
        position_axes=num_axes(positions),
    )


def _find_image_tokens(ids: Tensor, is_replaced: Tensor, hf: HfProcessor) -> tuple[int, Tensor]:
    """Return the commonest token whose embedding the model replaces, and all such tokens."""
    is_replaced = is_replaced.cpu()
    replaced_tokens = ids[is_replaced].unique()
    if not is_replaced.any() or not is_replaced.equal(torch.isin(ids, replaced_tokens)):
        raise refusal("its images do not take the places of their own tokens")
    image_token = int(ids[is_replaced].mode().values)
    if len(replaced_tokens) == 1:
        return image_token, replaced_tokens
    # Where there are several, a larger image may have still more.
    all_tokens = hf.image_tokens()
    if not all_tokens >= set(replaced_tokens.tolist()):
        raise refusal("it changes the embeddings of the text around an image")
    return image_token, torch.tensor(sorted(all_tokens))


def _extra_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's arguments that a step does not carry by itself."""
    extra = {
        name: value
        for name, value in arguments.items()
        if name not in _STANDARD_ARGUMENTS and isinstance(value, Tensor | list | tuple | dict)
    }
    for name in extra:
        for word, cause in _REFUSED_ARGUMENTS.items():
            if word in name:
                raise refusal(f"its text model {cause}")
    return extra


def _deepstack_keys(value: Any, shape: torch.Size) -> _DeepstackKeys | None:
    """Return the keys of a list or a dict whose values all have that shape, or else None."""
    if isinstance(value, Tensor):
        return None
    keys = tuple(value) if isinstance(value, dict) else range(len(value))
    if all(getattr(value[key], "shape", None) == shape for key in keys):
        return keys
    return None


def _label_table(name: str, value: Any, ids: Tensor, model: Any) -> Tensor:
    """Return a table from which an argument can be looked up by token id.

    The model is refused unless the argument is a label for each token that follows from its id,
    and is 0 for text.
    """
    if isinstance(value, Tensor) and not value.is_floating_point() and value.numel() == len(ids):
        labels = value[0].cpu()
        num_rows = max(model.get_input_embeddings().num_embeddings, int(ids.max()) + 1)
        table = labels.new_zeros(num_rows, *labels.shape[1:])
        table[ids] = labels
        if table[ids].equal(labels) and not labels[-1].any():  # The last token is text.
            return table
    raise refusal(f"its text model takes more than embeddings ({name})")


def _bidirectional_layers(masks: Any, is_image: Tensor, model: Any) -> frozenset[str]:
    """Return the types of layer whose masks let an image's tokens all attend to one another."""
    if not isinstance(masks, dict):
        masks = {FULL: masks, SLIDING: masks}
    sliding_window = getattr(model.config.get_text_config(), "sliding_window", None)
    layer_types = set()
    for layer_type, mask in masks.items():
        window = sliding_window if layer_type == SLIDING else None
        if _is_bidirectional(mask, is_image, window):
            layer_types.add(layer_type)
    return frozenset(layer_types)


def _is_bidirectional(mask: Any, is_image: Tensor, window: int | None) -> bool:
    """Return whether the mask is more than causal, and refuse one that we cannot reproduce."""
    if mask is None or mask.ndim < 4:
        return False
    if mask.dtype is not torch.bool:
        mask = mask == 0  # Such a mask is added to the scores.
    is_visible = mask[0, 0].cpu()
    looks_ahead = is_visible.triu(1)
    if not looks_ahead.any():
        return False
    span_ids = (~is_image).cumsum(0)  # The tokens of one image have the same number here.
    in_same_image = is_image & is_image[:, None] & (span_ids == span_ids[:, None])
    if not looks_ahead.equal(in_same_image.triu(1)):
        raise refusal("its bidirectional attention reaches beyond one image's tokens")
    num_spans = len(span_ids[is_image].unique())
    sees_past_window = window and is_visible.tril(-window).any()
    if num_spans != 2 or sees_past_window:
        raise refusal("an image has bidirectional attention in pieces, or past the window")
    return True


def logit_scales(forward: TracedForward, ids: Tensor, vocab_size: int) -> tuple[float, float]:
    """Return the factor that the model applies to its logits, and their soft cap or 0.

    Both are measured, as a model with a tower may ignore those in its text config. A tiny output
    of the head shows the factor, a huge one shows the cap, and the others check both.
    """
    head_outputs = torch.linspace(-40, 40, vocab_size)
    head_outputs[:2] = torch.tensor([2.0**-12, 2.0**24])
    logits = forward.logits(ids, head_outputs).float()
    if logits.shape == head_outputs.shape:
        scale = float(logits[0] / head_outputs[0])
        is_capped = logits[1] < scale * head_outputs[1] / 2
        soft_cap = float(logits[1]) if is_capped else 0
        expected = head_outputs * scale
        if soft_cap:
            expected = (expected / soft_cap).tanh() * soft_cap
        if torch.allclose(logits, expected, rtol=1e-5, atol=1e-5):
            return scale, soft_cap
    raise refusal("it changes its logits by more than a factor and a soft cap")
