"""Loads the `transformers` model that the general family's encoder and decoder share.

The scheduler thread calls `open_checkpoint`, then `load_tower` unless only the language model is
served, and then `load_decoder` unless only the encoder is.
"""

from pathlib import Path
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from engine._api.settings import Settings
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.decoder import Decoder
from engine._models.families.family import DecoderLoader, Tick
from engine._models.families.lfm2 import load_lfm2
from engine._models.families.lfm3 import load_lfm3
from engine._models.families.llama import TRAITS, load_llama
from engine._models.families.qwen3_5 import load_qwen3_5
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.modules import Modules
from engine._models.general.refusal import on_trial
from engine._models.general.survey import (
    DEEPSTACK_ARGUMENTS,
    Findings,
    logit_scales,
    survey,
    survey_text,
)
from engine._models.general.text_model import TextModel, check_layers
from engine._models.general.traced_forward import TracedForward
from engine._models.quantised import Scheme
from engine._ops.device import DeviceOps

# These text models have recurrent layers, so they run only on our layers.
_HYBRID_DECODERS = MappingProxyType(
    {
        "lfm2": load_lfm2,
        "lfm3": load_lfm3,
        "qwen3_5_moe_text": load_qwen3_5,
        "qwen3_5_text": load_qwen3_5,
    }
)


class GeneralModel:
    """A model's modules, and what trying them out at start-up has shown."""

    modules: Modules
    forward: TracedForward
    findings: Findings
    _logit_scales: tuple[float, float]

    def __init__(self, folder: Path, config: Any, settings: Settings, hf: HfProcessor) -> None:
        self._folder = folder
        self._config = config
        self._settings = settings
        self._hf = hf
        self._may_use_our_layers = settings.model_impl != "transformers"
        self._load_hybrid: DecoderLoader | None = None
        if self._may_use_our_layers:
            self._load_hybrid = _HYBRID_DECODERS.get(config.get_text_config().model_type)

    def open_checkpoint(self, ops: DeviceOps, tick: Tick, scheme: Scheme | None) -> Checkpoint:
        """Build the modules, and return the weights under the modules' names."""
        if not (self._settings.encode_only or self._load_hybrid):
            check_layers(self._config.get_text_config())
        with on_trial("building it"):
            self.modules = Modules(self._config, ops)
        return self.modules.read(self._folder, tick, self._settings, scheme)

    def load_tower(self, weights: Weights) -> None:
        """Learn what the model does with images, and then load all but its text model."""
        self.forward = TracedForward(self.modules, weights, weights.ops)
        with on_trial("its forward pass"):
            self.findings = survey(self.forward, self._hf, self.modules.model)
            self._find_logit_scales()
        self.forward.load_linears(weights)

    def _survey_without_tower(self, ops: DeviceOps) -> None:
        """Learn what the model does around its text model, from a prompt without an image."""
        self.forward = TracedForward(self.modules, None, ops)
        with on_trial("its forward pass"):
            self.findings = survey_text(self.forward, self._text_ids(), self.modules.model)
            self._find_logit_scales()

    def _text_ids(self) -> Tensor:
        """Return a prompt of two tokens of plain text."""
        return self._hf.two_image_inputs["input_ids"][:, :2]

    def _find_logit_scales(self) -> None:
        vocab_size = self.modules.head.out_features
        self._logit_scales = logit_scales(self.forward, self._text_ids(), vocab_size)

    def load_decoder(self, weights: Weights, config: Any) -> Decoder:
        """Load the text model on our layers if they can express it, or else on its own modules."""
        if self._settings.language_model_only:
            self._survey_without_tower(weights.ops)
        decoder = self._load_on_our_layers(weights, config)
        if decoder is None:
            with on_trial("its text model"):
                decoder = TextModel(self.modules, weights, self.findings)
        scale, soft_cap = self._logit_scales
        decoder.scales = replace(decoder.scales, logits=scale, cap=soft_cap)
        return decoder

    def _load_on_our_layers(self, weights: Weights, config: Any) -> Decoder | None:
        findings = self.findings
        extra_arguments = set(findings.token_labels)
        if findings.deepstack_argument:
            extra_arguments.add(findings.deepstack_argument)

        traits = TRAITS.get(config.get_text_config().model_type)
        if self._may_use_our_layers and traits:
            supported_arguments = DEEPSTACK_ARGUMENTS if traits.deepstack else set()
            supports_positions = findings.position_axes == 1 or traits.mrope_sections
            if supports_positions and extra_arguments <= supported_arguments:
                return load_llama(weights, config, findings.bidirectional_layers)
        elif self._load_hybrid and not (findings.bidirectional_layers or extra_arguments):
            return self._load_hybrid(weights, config)
        return None

    def unload(self) -> None:
        """Let go of the weights now, though the modules and their stand-ins refer to one another.

        A module without weights, such as an activation, is left alone, as the whole process may
        share it.
        """
        with_weights = [module for module in self.modules.paths if module.state_dict()]
        for owner in (self.forward, *with_weights, self.modules):
            vars(owner).clear()
