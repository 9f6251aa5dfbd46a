"""Rewrites a JSON schema into one that llguidance can enforce. It runs in a worker.

A rewrite may allow fewer replies than the original, never more. What cannot be rewritten is refused
by its path, such as `json_schema.properties.a.uniqueItems`. If the schema has llguidance's
`"x-guidance": {"lenient": true}`, it is ignored instead, and its path is recorded for the reply.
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

# These keywords hold one schema, a list of schemas, or schemas by name.
_SCHEMA_KEYWORDS = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_UNENFORCEABLE_KEYWORDS = frozenset(
    {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"}
    | {"if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
_PROPERTY_COUNT_KEYWORDS = ("minProperties", "maxProperties")
# Within `propertyNames`, these keywords rule out no name.
_NEUTRAL_NAME_KEYWORDS = ("type", "title", "description", "default", "examples")
_MAX_EXACT_INTEGER = 1 << 53  # A float holds every integer up to here exactly.
_MAX_DIVISOR = 1 << 16  # The lexer has a state for each remainder.
_MAX_PROBE_CHARACTERS = 2048  # Anything longer is left to the compiler's trial.
_MAX_SECONDS = 5  # This is processor time, for all of a request's schemas together.
_JSON_RULE = re.compile(r"^(\w+): %json (\{.*\})$", re.MULTILINE)
# These are how pydantic 2.12 starts the pattern of a Decimal, and how it bounds the digits.
_DECIMAL_PREFIX = "^(?!^[-+.]*$)[+-]?0*"
_DIGITS_LOOKAHEAD = re.compile(r"\(\?=(\[\\d\.\]\{1,\d+\})0\*\$\)")


class SchemaRewriter:
    """Rewrites the schemas of one request's field `param`, on the thread that created it."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._ignored_paths: list[str] = []
        self._one_of_paths: list[str] = []
        self._root: Mapping[str, Any] = {}
        self._lenient = False

    def rewrite(self, schema: Mapping[str, Any], path: str) -> _Schema:
        """Return a schema that can be enforced. `path` names the original in errors."""
        options = schema.get("x-guidance")
        self._lenient = isinstance(options, dict) and options.get("lenient") is True
        self._root = schema
        return self._rewrite(dict(schema), path)

    def rewrite_lark(self, lark: str, path: str) -> str:
        """Rewrite each rule of a Lark grammar that is one schema, on one line."""

        def rewrite_rule(rule: re.Match[str]) -> str:
            name, schema_json = rule.groups()
            try:
                schema = json.loads(schema_json)
            except ValueError:
                return rule[0]
            rewritten = self.rewrite(schema, f"{path}.{name}")
            return f"{name}: %json {json.dumps(rewritten)}"

        return _JSON_RULE.sub(rewrite_rule, lark)

    def ignored(self, warnings: Sequence[str]) -> list[str]:
        """Return the paths of the keywords that are not enforced, given the compiler's warnings.

        The compiler names no path. If it cannot tell that the branches of a `oneOf` are disjoint,
        each `oneOf` is named. For any other keyword that it has ignored, the whole field is.
        """
        paths = list(self._ignored_paths)
        for warning in warnings:
            if warning.startswith("oneOf") and self._one_of_paths:
                paths += self._one_of_paths
            else:
                paths.append(self._param)
        return list(dict.fromkeys(paths))

    def _rewrite(self, schema: _Schema, path: str) -> _Schema:
        self._check_time()
        schema = self._rewrite_property_names(schema)
        schema = _clamp_integer_bounds(schema)
        schema = _rewrite_decimal_pattern(schema)
        schema = self._drop_numbers_as_strings(schema)

        rewritten: _Schema = {}
        for keyword, value in schema.items():
            keyword_path = f"{path}.{str(keyword)[:40]}"[:200]
            if _is_redundant(keyword, schema):
                continue
            if _cannot_enforce(keyword, schema):
                if not self._lenient:
                    raise InvalidRequestError("this cannot be enforced", keyword_path)
                self._ignored_paths.append(keyword_path)
                continue
            if keyword == "oneOf":
                self._one_of_paths.append(keyword_path)

            if keyword in _SCHEMA_LIST_KEYWORDS and isinstance(value, list):
                rewritten[keyword] = [
                    self._rewrite_subschema(subschema, f"{keyword_path}[{index}]")
                    for index, subschema in enumerate(value)
                ]
            elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                rewritten[keyword] = {
                    name: self._rewrite_subschema(subschema, f"{keyword_path}.{name}")
                    for name, subschema in value.items()
                }
            elif keyword in _SCHEMA_KEYWORDS:
                rewritten[keyword] = self._rewrite_subschema(value, keyword_path)
            else:
                rewritten[keyword] = value
        return rewritten

    def _rewrite_subschema(self, schema: object, path: str) -> object:
        if schema in ({"not": {}}, {"not": True}):  # This is how zod says `undefined`.
            return False
        if isinstance(schema, dict):
            return self._rewrite(schema, path[:200])
        return schema

    def _check_time(self) -> None:
        check_cancelled()
        if time.thread_time() > self._deadline:
            raise InvalidRequestError("it is too large to compile", self._param)

    def _drop_numbers_as_strings(self, schema: _Schema) -> _Schema:
        """Drop the branch that spells a number as a string, if its pattern cannot be enforced.

        No other branch is dropped: of a set or null, only null would be left.
        """
        branches = schema.get("anyOf")
        if not isinstance(branches, list):
            return schema
        if not all(isinstance(branch, dict) for branch in branches):
            return schema
        if not any(branch.get("type") == "number" for branch in branches):
            return schema

        kept_branches = []
        for branch in branches:
            self._check_time()
            is_string = branch.get("type") == "string"
            if is_string and _cannot_enforce("pattern", _rewrite_decimal_pattern(branch)):
                continue
            kept_branches.append(branch)
        return schema | {"anyOf": kept_branches}

    def _rewrite_property_names(self, schema: _Schema) -> _Schema:
        """Replace the `propertyNames` that zod and pydantic write for a mapping, if possible.

        For example, names from the enum `["a", "b"]` become `patternProperties` with the single
        pattern `^(?:a|b)$`, and no additional properties.
        """
        names_schema = self._resolve(schema.get("propertyNames"))
        if not isinstance(names_schema, dict) or names_schema.get("type", "string") != "string":
            return schema
        rules = {
            keyword: value
            for keyword, value in names_schema.items()
            if keyword not in _NEUTRAL_NAME_KEYWORDS
        }
        if not rules:
            return _without_keyword(schema, "propertyNames")
        if schema.get("properties") or schema.get("patternProperties"):
            return schema

        rules = _name_rules_as_pattern(rules)
        has_only_pattern = rules.keys() - {"format"} == {"pattern"}
        if not has_only_pattern or _cannot_enforce("pattern", rules):
            return schema
        rewritten = _without_keyword(schema, "propertyNames")
        value_schema = schema.get("additionalProperties", True)
        rewritten["patternProperties"] = {rules["pattern"]: value_schema}
        rewritten["additionalProperties"] = False
        return rewritten

    def _resolve(self, schema: object) -> object:
        """Return the schema that `true`, or a lone reference such as `#/$defs/A`, stands for."""
        if schema is True:
            return {}
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            match str(schema["$ref"]).split("/"):
                case ["#", section, name] if isinstance(self._root.get(section), dict):
                    return self._root[section].get(name)
        return schema


def _without_keyword(schema: _Schema, keyword: str) -> _Schema:
    return {other: value for other, value in schema.items() if other != keyword}


def _name_rules_as_pattern(rules: _Schema) -> _Schema:
    """Return a list of names, or bounds on their length, as a pattern. Keep any other rules."""
    if rules.keys() in ({"enum"}, {"const"}):
        names = rules.get("enum", [rules.get("const")])
        if all(isinstance(name, str) for name in names):
            alternatives = "|".join(re.escape(name) for name in names)
            return {"pattern": f"^(?:{alternatives})$"}
    elif rules.keys() <= {"minLength", "maxLength"}:
        min_length = rules.get("minLength", 0)
        max_length = rules.get("maxLength", "")
        return {"pattern": f"^.{{{min_length},{max_length}}}$"}
    return rules


def _clamp_integer_bounds(schema: _Schema) -> _Schema:
    """Clamp an integer's far bounds, such as the extremes of 64 bits, which llguidance refuses."""
    if schema.get("type") != "integer":
        return schema
    clamped = dict(schema)
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(schema.get(keyword), int | float):
            clamped[keyword] = max(schema[keyword], -_MAX_EXACT_INTEGER)
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(keyword), int | float):
            clamped[keyword] = min(schema[keyword], _MAX_EXACT_INTEGER)
    return clamped


def _rewrite_decimal_pattern(schema: _Schema) -> _Schema:
    """Replace the look-aheads in pydantic's pattern for a Decimal with patterns that must match."""
    pattern = schema.get("pattern")
    if not isinstance(pattern, str) or not pattern.startswith(_DECIMAL_PREFIX):
        return schema
    if "allOf" in schema:
        return schema
    body = _DIGITS_LOOKAHEAD.sub("", pattern.removeprefix(_DECIMAL_PREFIX))
    body = body.replace("0*$", "").removesuffix("$")
    patterns = [r"^-?\d+(\.\d+)?$", f"^-?0?{body}$"]
    patterns += [f"^-?0?{digits}$" for digits in _DIGITS_LOOKAHEAD.findall(pattern)]
    rewritten = _without_keyword(schema, "pattern")
    rewritten["allOf"] = [{"pattern": required} for required in patterns]
    return rewritten


def _has_inexact_integer(value: object) -> bool:
    """Return whether the value holds an integer that llguidance would round to a float."""
    if isinstance(value, dict):
        return any(map(_has_inexact_integer, value.values()))
    if isinstance(value, list):
        return any(map(_has_inexact_integer, value))
    return isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER


def _is_redundant(keyword: str, schema: _Schema) -> bool:
    """Return whether the keyword, which llguidance would refuse, asks for nothing of its own."""
    if keyword == "format":  # zod names a format of its own beside the pattern that defines it.
        return "pattern" in schema and _cannot_enforce(keyword, schema)
    return keyword == "uniqueItems" and schema[keyword] is False


def _cannot_enforce(keyword: str, schema: _Schema) -> bool:
    """Return whether llguidance cannot enforce this keyword of the schema.

    Of some keywords it enforces only some values, so it is asked with a small probe schema.
    """
    value = schema.get(keyword)
    if keyword in ("const", "enum"):
        return _has_inexact_integer(value)
    if keyword == "multipleOf" and type(value) in (int, float):
        digits = Decimal(str(value)).normalize().as_tuple().digits
        divisor = int("".join(map(str, digits)))
        return divisor > _MAX_DIVISOR
    if keyword in ("pattern", "format") and isinstance(value, str):
        return _llguidance_refuses({"type": "string", keyword: value})
    if keyword in _PROPERTY_COUNT_KEYWORDS:
        probe = {name: schema[name] for name in (keyword, "required") if name in schema}
        probe["type"] = "object"
        probe["properties"] = dict.fromkeys(schema.get("properties", ()), True)
        return _llguidance_refuses(probe)
    return keyword in _UNENFORCEABLE_KEYWORDS


def _llguidance_refuses(probe: _Schema) -> bool:
    source = LLMatcher.grammar_from_json_schema(probe)
    if len(source) > _MAX_PROBE_CHARACTERS:
        return False
    error_message = LLMatcher.validate_grammar(source)
    return bool(error_message)
