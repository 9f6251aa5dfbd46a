"""Takes llama.cpp's GBNF, which is also what vLLM's clients send, in place of Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from engine._api.errors import InvalidRequestError

_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
# The converter is pure Python, and its time grows with the square of a chain of rules.
_MAX_CHARACTERS, _MAX_RULES = 1 << 18, 1024


def as_lark(grammar: str) -> str:
    if not _ROOT.search(grammar):
        return grammar
    if len(grammar) > _MAX_CHARACTERS or grammar.count("::=") > _MAX_RULES:
        limits = f"{_MAX_CHARACTERS:,} characters and {_MAX_RULES:,} rules"
        raise InvalidRequestError(f"GBNF may have {limits}", "grammar")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises no narrower kind
        raise InvalidRequestError(f"is not valid GBNF: {str(error)[:200]}", "grammar") from None
