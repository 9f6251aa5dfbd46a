"""Writes the grammar of strings, numbers and constants, for `argument_rules`.

This runs in the worker thread that reads the request.
"""

import json
from types import MappingProxyType

from llguidance import LLMatcher, regex_to_lark

from engine import InvalidRequestError
from frontends._server.tool_calls.rules import ANYTHING, LarkRules, json_expression, one_of
from frontends._server.tool_calls.schema import (
    MAX_PATH_LENGTH,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    Schema,
    SchemaExpander,
)
from frontends._server.tool_calls.values import PYTHON_LITERALS, quoted

# Only the engine knows which values of these keywords it can enforce.
ENGINE_CHECKED_KEYWORDS = ("pattern", "format", "multipleOf")

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"\d\d(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMAT_PATTERNS = MappingProxyType(
    {
        "date": f"{_DATE}|{_LEAP_DAY}",
        "time": _TIME,
        "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
        "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "email": r"[\w.+-]+@[A-Za-z\d-]+(\.[A-Za-z\d-]+)+",
    }
)
_MAX_EXACT_INTEGER = 1 << 53  # A float holds every integer up to this one exactly.
_MAX_PATTERN_LENGTH = 2048  # A longer pattern could overflow the compiler's stack.


def constant_expression(schema: Schema) -> str:
    """Return the expression for a constant, a boolean or null, as JSON or Python writes it."""
    if "const" in schema:
        values = [schema["const"]]
    elif schema["type"] == "null":
        values = [None]
    else:
        values = [True, False]
    literals = [json.dumps(value, ensure_ascii=False) for value in values]
    literals += [python for python, as_json in PYTHON_LITERALS.items() if as_json in literals]
    return one_of(map(quoted, literals))


def write_json_string(rules: LarkRules, expander: SchemaExpander, schema: Schema, path: str) -> str:
    """Return the rule for a string in JSON's notation."""
    string_schema = {key: schema[key] for key in ("type", *STRING_KEYWORDS) if key in schema}
    return _write_json_scalar(rules, string_schema, expander.function.strict, path)


def write_number(rules: LarkRules, expander: SchemaExpander, schema: Schema, path: str) -> str:
    """Return the rule for a number or an integer."""
    bounds = {key: schema[key] for key in NUMBER_KEYWORDS if key in schema}
    # llguidance refuses the extremes of 64 bits, which schema generators give as bounds.
    for key in bounds.keys() & {"minimum", "exclusiveMinimum"}:
        bounds[key] = max(bounds[key], -_MAX_EXACT_INTEGER)
    for key in bounds.keys() & {"maximum", "exclusiveMaximum"}:
        bounds[key] = min(bounds[key], _MAX_EXACT_INTEGER)
    number_schema = {"type": schema["type"], **bounds}
    if bounds and not _compiles(json_expression(number_schema, strict=True)):
        for key in sorted(bounds):
            expander.report_unenforced(f"{path}.{key}")
        number_schema = {"type": schema["type"]}
    return _write_json_scalar(rules, number_schema, expander.function.strict, path)


def _write_json_scalar(rules: LarkRules, schema: Schema, strict: bool, path: str) -> str:
    """Return a `%json` rule, which is shared unless the engine may have to name a path in it."""
    if schema.keys() & ENGINE_CHECKED_KEYWORDS:
        return rules.add_json(schema, strict, path)
    return rules.add(json_expression(schema, strict))


def write_bare_string(
    rules: LarkRules, expander: SchemaExpander, schema: Schema, path: str, quotes: tuple[str, str]
) -> str:
    """Return the expression for a string that has no escapes, with the quotes around it."""
    opening, closing = quotes
    # The parser sees only text, so the string may not spell its own end.
    # GLM's compact quote ends in the next tag's `<`, which could also start a second quote.
    end_mark = closing.strip().removesuffix("<")
    if "const" not in schema:
        terms = [ANYTHING, f"~({ANYTHING} {quoted(end_mark)} {ANYTHING})"]
    elif end_mark in schema["const"]:
        raise InvalidRequestError(
            "this model's calls cannot hold that text", path[:MAX_PATH_LENGTH]
        )
    else:
        terms = [quoted(schema["const"])]
    constraints = _string_constraints(expander, schema, path)
    content = " & ".join(terms + constraints)

    if closing.rstrip() in rules.special_tokens:
        return f"{rules.literal(opening)} {rules.add(content, 'STRING')} {rules.literal(closing)}"
    if not constraints and "const" not in schema:
        # Free text may end in a line break itself, so one that starts the quote can be left out.
        closing = closing.lstrip()
    # The terminal includes the closing quote, or the lexer would take that for more of the string.
    terminal = rules.add(f"({content}) {quoted(closing)}", "STRING")
    return f"{rules.literal(opening)} {terminal}"


def _string_constraints(expander: SchemaExpander, schema: Schema, path: str) -> list[str]:
    """Return a regular expression for each of a string's length, pattern and format."""
    constraints = []
    if schema.keys() & {"minLength", "maxLength"}:
        min_length = schema.get("minLength", 0)
        max_length = schema.get("maxLength", "")
        constraints.append(f"/(?s:.){{{min_length},{max_length}}}/")
    if "pattern" in schema:
        expression = _pattern_expression(schema["pattern"])
        if expression:
            constraints.append(expression)
        else:
            expander.report_unenforced(f"{path}.pattern")
    if schema.get("format") in _FORMAT_PATTERNS:
        constraints.append(f"/{regex_to_lark(_FORMAT_PATTERNS[schema['format']], 'dw')}/")
    elif "format" in schema and "pattern" not in schema:
        expander.report_unenforced(f"{path}.format")
    return constraints


def _pattern_expression(pattern: str) -> str | None:
    """Return an expression for the texts that contain a match, or None if llguidance cannot."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        return None
    # A terminal matches the whole text, so an end without an anchor gets a wildcard.
    before = "(?s:.*)"
    after = "(?s:.*)"
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        pattern = pattern[:-1]
        after = ""
    if pattern.startswith("^"):
        pattern = pattern[1:]
        before = ""
    expression = f"/{before}({regex_to_lark(pattern, 'dw')}){after}/"
    return expression if _compiles(expression) else None


def _compiles(expression: str) -> bool:
    error = LLMatcher.validate_grammar(f"start: {expression}")
    return not error
