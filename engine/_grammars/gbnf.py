"""Converts llama.cpp's GBNF, which vLLM's clients also send, to Lark. It runs in a worker."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from engine._api.errors import InvalidRequestError

_GBNF_ROOT_RULE = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
# The converter is pure Python, and its time grows with the square of a chain of rules.
_MAX_CHARACTERS = 1 << 18
_MAX_RULES = 1024


def as_lark(grammar: str) -> str:
    """Return the grammar in Lark's syntax. One without GBNF's root rule is taken to be Lark."""
    if not _GBNF_ROOT_RULE.search(grammar):
        return grammar
    if len(grammar) > _MAX_CHARACTERS or grammar.count("::=") > _MAX_RULES:
        limits = f"{_MAX_CHARACTERS:,} characters and {_MAX_RULES:,} rules"
        raise InvalidRequestError(f"GBNF may have {limits}", "grammar")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises nothing more specific.
        raise InvalidRequestError(f"is not valid GBNF: {str(error)[:200]}", "grammar") from None
