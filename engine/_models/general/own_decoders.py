"""Names the text models that have a file of their own in `families/`, and their loaders.

The scheduler thread asks for one as it loads the general family.
"""

from typing import Any, NamedTuple

from engine._models.families.deepseek_ocr import load_deepseek_ocr
from engine._models.families.family import DecoderLoader
from engine._models.families.glm_moe import load_glm_moe
from engine._models.families.hunyuan_text import load_hunyuan
from engine._models.families.lfm2 import load_lfm2
from engine._models.families.lfm3 import load_lfm3
from engine._models.families.qwen3_5 import load_qwen3_5


class OwnDecoder(NamedTuple):
    """Says how to load a text model on our layers.

    With `stored_layers`, the loader reads the layers under the names that they have in the files.
    `transformers` would first join each layer's experts in host memory, and do so on every rank.
    """

    load: DecoderLoader
    stored_layers: bool = False


def own_decoder(text_config: Any) -> OwnDecoder | None:
    """Return how to load this text model, or None if no file of ours computes it."""
    match text_config.model_type:
        case "qwen3_5_text" | "qwen3_5_moe_text":
            return OwnDecoder(load_qwen3_5)
        case "lfm2":
            return OwnDecoder(load_lfm2)
        case "lfm3":
            return OwnDecoder(load_lfm3)
        case "deepseek_ocr2_text" | "unlimited_ocr_text" if text_config.topk_method == "greedy":
            return OwnDecoder(load_deepseek_ocr, stored_layers=True)
        case "glm4v_moe_text" if text_config.norm_topk_prob:
            return OwnDecoder(load_glm_moe, stored_layers=True)
        case "hunyuan_vl_text":
            return OwnDecoder(load_hunyuan, stored_layers=True)
    return None
