"""Puts the general family together. Of all media, it takes only images."""

from pathlib import Path
from typing import Any

from engine._api.settings import Settings
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.general.encoder import GeneralEncoder
from engine._models.general.image_processor import GeneralImageProcessor
from engine._models.general.model import GeneralModel
from engine._models.general.refusal import refusal


def _refuse_cross_attention(config: Any) -> None:
    if config.is_encoder_decoder:
        raise refusal("its decoder uses cross-attention to an encoder")
    if getattr(config.get_text_config(), "cross_attention_layers", None):
        raise refusal("its text model uses cross-attention to the images")


def general_family(
    folder: Path,
    settings: Settings,
    config: Any,
    hf_processor: Any,
    processor_class: type[GeneralImageProcessor] = GeneralImageProcessor,
) -> Family:
    """Return the family that serves the folder's weights with this config and this processor."""
    image = processor_class(config, hf_processor)
    model = GeneralModel(folder, config, settings, image.hf)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        encoder=GeneralEncoder(config, model, image),
        load_decoder=model.load_decoder,
        open_checkpoint=model.open_checkpoint,
        numbered=image.hf.numbered,
    )


def general_spec(processor_class: type[GeneralImageProcessor]) -> FamilySpec:
    """Return the spec of the general family, with this class of image processor."""

    def build(folder: Path, settings: Settings) -> Family:
        config = read_config(folder)
        _refuse_cross_attention(config)
        hf_processor = read_hf_processor(folder, config)
        return general_family(folder, settings, config, hf_processor, processor_class)

    return FamilySpec(build=build)


GENERAL = general_spec(GeneralImageProcessor)
