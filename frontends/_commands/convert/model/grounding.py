"""Knows how DeepSeek-OCR and Unlimited-OCR are asked for a page, and turns a reply into Markdown.

Both write a label and a box before each block. This runs on the event loop.

    DeepSeek-OCR     <|ref|>title<|/ref|><|det|>[[68, 40, 520, 72]]<|/det|>
                     # Report
    Unlimited-OCR    <|det|>title [68, 40, 520, 72]<|/det|>Report
"""

import re
from typing import NamedTuple

from engine import NgramBanParams

TOKEN = "<|grounding|>"  # Only these models have this token.
_TABLE_CELL_TOKENS = (128821, 128822)  # These are <td> and </td>, which empty cells repeat.
# A reply that is cut off may end inside a tag.
_BOX = re.compile(
    r"(?:<\|ref\|>[^<]*(?:<\|/ref\|>|\Z)(?:<\|det\|>[^<]*(?:<\|/det\|>|\Z))?"
    r"|<\|det\|>(?P<label>\w*)[^<]*(?:<\|/det\|>|\Z))\s*"
)


class Recipe(NamedTuple):
    """The prompt and the guard against loops that a model's makers recommend."""

    prompt: str
    ngram_ban: NgramBanParams


_DEEPSEEK = Recipe(
    f"{TOKEN}Convert the document to markdown.",
    NgramBanParams(ngram_size=30, window_size=90, whitelist_token_ids=_TABLE_CELL_TOKENS),
)
_UNLIMITED = Recipe("document parsing.", NgramBanParams(ngram_size=35, window_size=128))


def recipe_for(model_name: str) -> Recipe:
    """Return the model's recipe. The two share a tokenizer, so only a name tells them apart."""
    return _UNLIMITED if "unlimited" in model_name.lower() else _DEEPSEEK


def without_boxes(reply: str) -> str:
    """Return the reply's blocks as paragraphs of Markdown."""

    def start_of_block(match: re.Match[str]) -> str:
        is_bare_title = match["label"] == "title" and not reply.startswith("#", match.end())
        return "\n\n## " if is_bare_title else "\n\n"

    markdown = _BOX.sub(start_of_block, reply)
    return re.sub(r"\n{3,}", "\n\n", markdown).strip()
