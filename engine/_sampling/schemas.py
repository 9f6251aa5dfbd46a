"""Rewrites a JSON schema into one that llguidance can enforce.

A rewrite may allow fewer replies than the original, never more. What cannot be rewritten is refused
by its place, or passed over if the schema has llguidance's `"x-guidance": {"lenient": true}`.
"""

import json
import re
from collections.abc import Mapping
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
_MAX_PROBE = 2048  # characters. Anything longer is left to the compiler's trial
_RULE = re.compile(r"^(\w+): %json (\{.*\})$", re.MULTILINE)
# How pydantic 2.12 starts the pattern of a Decimal, and how it bounds the digits.
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_DIGITS = re.compile(r"\(\?=(\[\\d\.\]\{1,\d+\})0\*\$\)")


def enforceable(schema: Mapping[str, Any], where: str) -> _Schema:
    """`where` names the schema in errors."""
    options = schema.get("x-guidance")
    lenient = isinstance(options, dict) and options.get("lenient") is True
    return _Rewriter(schema, lenient).rewrite(dict(schema), where)


def with_enforceable_schemas(lark: str, where: str) -> str:
    """Rewrites each rule of a Lark grammar that is one schema, on one line."""

    def rewritten(rule: re.Match[str]) -> str:
        try:
            schema = json.loads(rule[2])
        except ValueError:
            return rule[0]
        return f"{rule[1]}: %json {json.dumps(enforceable(schema, f'{where}.{rule[1]}'))}"

    return _RULE.sub(rewritten, lark)


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], lenient: bool) -> None:
        self._root = root
        self._lenient = lenient

    def rewrite(self, schema: _Schema, where: str) -> _Schema:
        check_cancelled()
        schema = _without_spelt_numbers(_decimal(self._record(schema)))
        kept = {}
        for key, value in schema.items():
            place = f"{where}.{str(key)[:40]}"
            if _asks_nothing(key, schema):
                continue
            if _cannot_enforce(key, schema):
                if self._lenient:
                    continue
                raise InvalidRequestError("this cannot be enforced", place[:200])
            if key in _LISTS and isinstance(value, list):
                value = [self._inner(each, f"{place}[{n}]") for n, each in enumerate(value)]
            elif key in _MAPS and isinstance(value, dict):
                value = {name: self._inner(each, f"{place}.{name}") for name, each in value.items()}
            elif key in _ONE:
                value = self._inner(value, place)
            kept[key] = value
        return kept

    def _inner(self, schema: object, where: str) -> object:
        if schema in ({"not": {}}, {"not": True}):  # zod's way to say `undefined`
            return False
        return self.rewrite(schema, where) if isinstance(schema, dict) else schema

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


def _without_spelt_numbers(schema: _Schema) -> _Schema:
    """Where a number may also be written as a string, it need not be.

    No other branch is dropped: of a set or null, only null would be left.
    """
    branches = schema.get("anyOf")
    if not (isinstance(branches, list) and all(isinstance(each, dict) for each in branches)):
        return schema
    if not any(each.get("type") == "number" for each in branches):
        return schema

    def spelt(branch: _Schema) -> bool:
        return branch.get("type") == "string" and _cannot_enforce("pattern", _decimal(branch))

    return schema | {"anyOf": [each for each in branches if not spelt(each)]}


def _asks_nothing(key: str, schema: _Schema) -> bool:
    if key == "format":  # zod names a format of its own beside the pattern that defines it
        return "pattern" in schema and _cannot_enforce(key, schema)
    return key == "uniqueItems" and schema[key] is False


def _cannot_enforce(key: str, schema: _Schema) -> bool:
    """Of some keywords, llguidance enforces only some values, so it is asked."""
    check_cancelled()
    if key in ("pattern", "format") and isinstance(schema.get(key), str):
        probe = {"type": "string", key: schema[key]}
    elif key in _COUNTS:
        probe = {name: schema[name] for name in (key, "required") if name in schema}
        probe |= {"type": "object", "properties": dict.fromkeys(schema.get("properties", ()), True)}
    else:
        return key in _NEVER
    source = LLMatcher.grammar_from_json_schema(probe)
    return len(source) <= _MAX_PROBE and bool(LLMatcher.validate_grammar(source))
