r"""Serves DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR through the general family.

Their users write the prompts themselves, with special tokens, as in "<image>\n<|grounding|>OCR."
The scheduler thread builds the family at start-up, from the makers' layout or `transformers`'.
"""

from pathlib import Path

from msgspec.structs import replace

from engine._api.settings import Settings
from engine._models.families.family import Family, FamilySpec
from engine._models.general.family import GENERAL, general_family
from engine._models.ocr_layouts import convert_layout

# None of these starts or ends a turn, so a caller can forge nothing with them.
_PROMPT_TOKENS = (
    "<|grounding|>",
    "<|ref|>",
    "<|/ref|>",
    "<|det|>",
    "<|/det|>",
    "<td>",
    "</td>",
    "<tr>",
    "</tr>",
)


def _build(folder: Path, settings: Settings) -> Family:
    parts = convert_layout(folder)
    if parts:
        family = general_family(folder, settings, parts.config, parts.processor)
    else:
        family = GENERAL.build(folder, settings)
    return replace(family, typed_tokens=_PROMPT_TOKENS, takes_typed_placeholders=True)


DEEPSEEK_OCR = FamilySpec(build=_build)
