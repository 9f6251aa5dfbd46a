"""Rewrites a JSON schema into one that llguidance can enforce.

A rewrite may allow fewer replies than the original, never more. What cannot be rewritten is refused
by its place. If the schema has llguidance's `"x-guidance": {"lenient": true}`, it is ignored
instead, and its place is recorded for the reply.
"""

import json
import re
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from engine._api.errors import InvalidRequestError
from media import check_cancelled

_Schema = dict[str, Any]

_ONE = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NEVER = frozenset(
    {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"}
    | {"if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
_COUNTS = ("minProperties", "maxProperties")
_NOTES = ("type", "title", "description", "default", "examples")
_EXACT = 1 << 53  # The integers up to here are all floats.
_MAX_DIVISOR = 1 << 16  # The lexer has a state for each remainder.
_MAX_PROBE = 2048  # characters. Anything longer is left to the compiler's trial
_MOST_SECONDS = 5  # of processor time, for all of a request's schemas
_RULE = re.compile(r"^(\w+): %json (\{.*\})$", re.MULTILINE)
# How pydantic 2.12 starts the pattern of a Decimal, and how it bounds the digits.
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_DIGITS = re.compile(r"\(\?=(\[\\d\.\]\{1,\d+\})0\*\$\)")


class SchemaRewriter:
    """Rewrites the schemas of one request's field `param`, on the thread that created it."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._ignored: list[str] = []
        self._one_ofs: list[str] = []
        self._root: Mapping[str, Any] = {}
        self._lenient = False

    def rewrite(self, schema: Mapping[str, Any], where: str) -> _Schema:
        """Return a schema that can be enforced. `where` is the place of the given one."""
        options = schema.get("x-guidance")
        self._lenient = isinstance(options, dict) and options.get("lenient") is True
        self._root = schema
        return self._rewrite(dict(schema), where)

    def rewrite_lark(self, lark: str, where: str) -> str:
        """Rewrite each rule of a Lark grammar that is one schema, on one line."""

        def rewritten(rule: re.Match[str]) -> str:
            try:
                schema = json.loads(rule[2])
            except ValueError:
                return rule[0]
            return f"{rule[1]}: %json {json.dumps(self.rewrite(schema, f'{where}.{rule[1]}'))}"

        return _RULE.sub(rewritten, lark)

    def ignored(self, warnings: Sequence[str]) -> list[str]:
        """Return the places of the keywords that are not enforced, given the compiler's warnings.

        The compiler names no place. If it cannot tell that the branches of a `oneOf` are disjoint,
        each `oneOf` is named. For any other keyword that it has ignored, the whole field is.
        """
        places = list(self._ignored)
        for warning in warnings:
            if warning.startswith("oneOf") and self._one_ofs:
                places += self._one_ofs
            else:
                places.append(self._param)
        return list(dict.fromkeys(places))

    def _rewrite(self, schema: _Schema, where: str) -> _Schema:
        self._check_time()
        schema = self._without_spelt_numbers(_decimal(_exact_bounds(self._record(schema))))
        kept = {}
        for key, value in schema.items():
            place = f"{where}.{str(key)[:40]}"[:200]
            if _asks_nothing(key, schema):
                continue
            if _cannot_enforce(key, schema):
                if not self._lenient:
                    raise InvalidRequestError("this cannot be enforced", place)
                self._ignored.append(place)
                continue
            if key == "oneOf":
                self._one_ofs.append(place)
            if key in _LISTS and isinstance(value, list):
                value = [self._inner(each, f"{place}[{n}]") for n, each in enumerate(value)]
            elif key in _MAPS and isinstance(value, dict):
                value = {name: self._inner(each, f"{place}.{name}") for name, each in value.items()}
            elif key in _ONE:
                value = self._inner(value, place)
            kept[key] = value
        return kept

    def _check_time(self) -> None:
        check_cancelled()
        if time.thread_time() > self._deadline:
            raise InvalidRequestError("it is too large to compile", self._param)

    def _without_spelt_numbers(self, schema: _Schema) -> _Schema:
        """Drop the branch that spells a number as a string, if its pattern cannot be enforced.

        No other branch is dropped: of a set or null, only null would be left.
        """
        branches = schema.get("anyOf")
        if not (isinstance(branches, list) and all(isinstance(each, dict) for each in branches)):
            return schema
        if not any(each.get("type") == "number" for each in branches):
            return schema

        def spelt(branch: _Schema) -> bool:
            self._check_time()
            return branch.get("type") == "string" and _cannot_enforce("pattern", _decimal(branch))

        return schema | {"anyOf": [each for each in branches if not spelt(each)]}

    def _inner(self, schema: object, where: str) -> object:
        if schema in ({"not": {}}, {"not": True}):  # zod's way to say `undefined`
            return False
        return self._rewrite(schema, where[:200]) if isinstance(schema, dict) else schema

    def _record(self, schema: _Schema) -> _Schema:
        """Says `propertyNames` in other words, as zod and pydantic write it for a mapping."""
        names = self._resolved(schema.get("propertyNames"))
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return schema
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        rules = {key: value for key, value in names.items() if key not in _NOTES}
        if not rules:
            return rest
        if schema.get("properties") or schema.get("patternProperties"):
            return schema
        listed = rules.get("enum", [rules.get("const")])
        if rules.keys() in ({"enum"}, {"const"}) and all(isinstance(n, str) for n in listed):
            rules = {"pattern": f"^(?:{'|'.join(map(re.escape, listed))})$"}
        elif rules.keys() <= {"minLength", "maxLength"}:
            rules = {"pattern": f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"}
        if rules.keys() - {"format"} != {"pattern"} or _cannot_enforce("pattern", rules):
            return schema
        values = {rules["pattern"]: schema.get("additionalProperties", True)}
        return rest | {"patternProperties": values, "additionalProperties": False}

    def _resolved(self, schema: object) -> object:
        if schema is True:
            return {}
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            match str(schema["$ref"]).split("/"):
                case ["#", section, name] if isinstance(self._root.get(section), dict):
                    return self._root[section].get(name)
        return schema


def _exact_bounds(schema: _Schema) -> _Schema:
    """Narrow an integer's far bounds, such as the extremes of 64 bits, which llguidance refuses."""
    if schema.get("type") != "integer":
        return schema
    narrowed = dict(schema)
    for key in schema.keys() & {"minimum", "exclusiveMinimum"}:
        if isinstance(schema[key], int | float):
            narrowed[key] = max(schema[key], -_EXACT)
    for key in schema.keys() & {"maximum", "exclusiveMaximum"}:
        if isinstance(schema[key], int | float):
            narrowed[key] = min(schema[key], _EXACT)
    return narrowed


def _decimal(schema: _Schema) -> _Schema:
    """Trades the look-aheads in pydantic's pattern for further patterns that must match too."""
    pattern = schema.get("pattern")
    if not (isinstance(pattern, str) and pattern.startswith(_DECIMAL)) or "allOf" in schema:
        return schema
    body = _DIGITS.sub("", pattern.removeprefix(_DECIMAL)).replace("0*$", "").removesuffix("$")
    patterns = [r"^-?\d+(\.\d+)?$", f"^-?0?{body}$"]
    patterns += [f"^-?0?{digits}$" for digits in _DIGITS.findall(pattern)]
    rest = {key: value for key, value in schema.items() if key != "pattern"}
    return rest | {"allOf": [{"pattern": each} for each in patterns]}


def _has_inexact_integer(value: object) -> bool:
    """Return whether the value holds an integer that llguidance would round to a float."""
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _asks_nothing(key: str, schema: _Schema) -> bool:
    if key == "format":  # zod names a format of its own beside the pattern that defines it
        return "pattern" in schema and _cannot_enforce(key, schema)
    return key == "uniqueItems" and schema[key] is False


def _cannot_enforce(key: str, schema: _Schema) -> bool:
    """Of some keywords, llguidance enforces only some values, so it is asked."""
    if key in ("const", "enum"):
        return _has_inexact_integer(schema[key])
    if key == "multipleOf" and type(schema[key]) in (int, float):
        digits = Decimal(str(schema[key])).normalize().as_tuple().digits
        return int("".join(map(str, digits))) > _MAX_DIVISOR
    if key in ("pattern", "format") and isinstance(schema.get(key), str):
        probe = {"type": "string", key: schema[key]}
    elif key in _COUNTS:
        probe = {name: schema[name] for name in (key, "required") if name in schema}
        probe |= {"type": "object", "properties": dict.fromkeys(schema.get("properties", ()), True)}
    else:
        return key in _NEVER
    source = LLMatcher.grammar_from_json_schema(probe)
    return len(source) <= _MAX_PROBE and bool(LLMatcher.validate_grammar(source))
