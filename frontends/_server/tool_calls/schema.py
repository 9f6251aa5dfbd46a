"""Reads a function's JSON schema as alternatives that each have one type, or one value."""

import operator
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine import InvalidRequestError
from frontends._server.tool_calls.format import Function

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_Any = Schema | bool
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Some = Annotated[list[_Any], msgspec.Meta(min_length=1)]
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = MappingProxyType(
    {
        "type": str | list[str],
        "nullable": bool,
        "const": Any,
        "enum": Annotated[list[Any], msgspec.Meta(min_length=1)],
        "properties": dict[str, _Any],
        "required": list[str],
        "additionalProperties": _Any,
        "items": _Any | list[_Any],
        "prefixItems": list[_Any],
        "allOf": Annotated[list[_Any], msgspec.Meta(min_length=1, max_length=1)],
        **dict.fromkeys(("anyOf", "oneOf"), _Some),
        **dict.fromkeys(("$ref", "pattern", "format"), str),
        **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), _Count),
        **dict.fromkeys(NUMBER_KEYWORDS, float),
    }
)
_UNENFORCED = frozenset(
    {"uniqueItems", "contains", "propertyNames", "patternProperties", "not", "if", "dependencies"}
    | {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
    | {"minProperties", "maxProperties", "additionalItems", "$dynamicRef", "$recursiveRef"}
)
# With these values, such a keyword asks for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "uniqueItems": (False,),
        "minProperties": (0,),
        "propertyNames": (True, {}, {"type": "string"}),
        **dict.fromkeys(
            ("additionalItems", "unevaluatedItems", "unevaluatedProperties"), (True, {})
        ),
    }
)
_BOUNDS = MappingProxyType(
    {
        "minimum": operator.ge,
        "maximum": operator.le,
        "exclusiveMinimum": operator.gt,
        "exclusiveMaximum": operator.lt,
    }
)
_ANNOTATIONS = ("title", "description", "default", "examples")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ENDLESS = 1 << 30  # characters or items. No context holds as many
_MOST_BRANCHES = 20_000  # references can multiply them without end


class SchemaExpander:
    """`ignored` collects the places of the keywords that are not enforced.

    It gives up once this thread's processor time passes `deadline`.
    """

    def __init__(self, function: Function, deadline: float) -> None:
        self.function = function
        self.ignored: list[str] = []
        self._left = _MOST_BRANCHES
        self._deadline = deadline

    def refuse(self, where: str) -> None:
        """Refuse the keyword at `where` if the function is strict, or else record it as ignored."""
        if self.function.strict:
            raise InvalidRequestError("this cannot be enforced", where[:200])
        self.ignored.append(where[:200])

    def check_size(self) -> None:
        if self._left < 0 or time.thread_time() > self._deadline:
            raise InvalidRequestError("it is too large to compile", self.function.where)

    def of(self, given: Schema | bool, where: str) -> list[tuple[Schema, str]]:
        """Each alternative, with its place."""
        self._left -= 1
        self.check_size()
        if given is False:
            return []
        schema = {} if given is True else self._known(given, where)
        null = [({"type": "null"}, where)] if schema.pop("nullable", False) else []
        if "$ref" in schema:
            return self._within(schema, *self._target(schema.pop("$ref"), where)) + null
        for keyword in ("allOf", "anyOf", "oneOf"):
            if options := schema.pop(keyword, None):
                places = ((each, f"{where}.{keyword}[{n}]") for n, each in enumerate(options))
                return [branch for each in places for branch in self._within(schema, *each)] + null
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            self._left -= len(values)
            self.check_size()
            self._check_values(schema, [v for v in values if not (null and v is None)], where)
            return [(_constant(value), where) for value in values] + null
        kinds = schema.get("type", TYPES)
        kinds = [kind.lower() for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        if not kinds or set(kinds) - set(TYPES):
            self.refuse(f"{where}.type")
            kinds = list(TYPES)
        return [(schema | {"type": kind}, where) for kind in dict.fromkeys(kinds)] + null

    def _check_values(self, schema: Schema, values: list[Any], where: str) -> None:
        """Refuse each keyword that a listed value may break, as only the values are enforced."""
        if "const" in schema and "enum" in schema and schema["const"] not in schema["enum"]:
            self.refuse(f"{where}.enum")
        for keyword, limit in schema.items():
            if not all(_surely_fits(value, keyword, limit) for value in values):
                self.refuse(f"{where}.{keyword}")

    def _known(self, schema: Schema, where: str) -> Schema:
        known = {}
        for key, value in schema.items():
            if key in _KEYWORDS:
                try:
                    msgspec.convert(value, _KEYWORDS[key])
                    known[key] = value
                except msgspec.ValidationError:
                    self.refuse(f"{where}.{key}")
            elif key in _UNENFORCED and not _asks_nothing(key, schema):
                self.refuse(f"{where}.{key}")
        for least, most in (("minLength", "maxLength"), ("minItems", "maxItems")):
            if known.get(most, 0) > _ENDLESS:  # as generators write the largest integer
                del known[most]
            if known.get(least, 0) > known.get(most, _ENDLESS):
                self.refuse(f"{where}.{least}")
                del known[least]
        if "oneOf" in known and not _has_discriminator(schema):  # its branches may overlap
            self.refuse(f"{where}.oneOf")
        return known

    def _within(self, outer: Schema, inner: Schema | bool, where: str) -> list[tuple[Schema, str]]:
        if isinstance(inner, bool):
            return self.of(inner and outer, where)
        merged = outer | inner
        for key in sorted(outer.keys() & inner.keys()):
            if key == "required" and isinstance(inner[key], list):
                merged[key] = outer[key] + inner[key]
            elif outer[key] != inner[key]:
                self.refuse(f"{where}.{key}")
                if key == "properties" and isinstance(inner[key], dict):
                    merged[key] = outer[key] | inner[key]
        return self.of(merged, where)

    def _target(self, reference: str, where: str) -> tuple[Schema | bool, str]:
        root, *path = reference.split("/")
        target: object = self.function.schema if root == "#" else None
        for step in path:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if isinstance(target, dict | bool):
            return target, ".".join([self.function.where, *path])
        self.refuse(f"{where}.$ref")
        return True, where


def without_annotations(schema: Any, depth: int = 16) -> Any:
    """Return a schema, or a list of them, without the keywords that only describe it.

    Descriptions are most of a large set of tools, and would fill the grammar's allowance. Those
    more than `depth` levels down are left.
    """
    if depth and isinstance(schema, list):
        return [without_annotations(each, depth - 1) for each in schema]
    if not depth or not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    for key in kept.keys() & _INNER_SCHEMAS:
        kept[key] = without_annotations(kept[key], depth - 1)
    for key in kept.keys() & _NAMED_SCHEMAS:
        if isinstance(kept[key], dict):
            named = kept[key].items()
            kept[key] = {name: without_annotations(inner, depth - 1) for name, inner in named}
    return kept


def argument_types(function: Function, deadline: float) -> dict[str | None, set[str]]:
    """Return the types that each listed argument may have, and under None, those of any other."""
    branches = SchemaExpander(function, deadline)
    found = branches.of(function.schema, function.where)
    objects = [(schema, where) for schema, where in found if schema["type"] == "object"]
    keys = {key for schema, _ in objects for key in schema.get("properties", {})}
    types = {key: set[str]() for key in (None, *keys)}
    for schema, where in objects:
        listed = schema.get("properties", {})
        others = schema.get("additionalProperties", not listed)
        of_others = {each["type"] for each, _ in branches.of(others, where)}
        for key in types:
            if key in listed:
                types[key] |= {each["type"] for each, _ in branches.of(listed[key], where)}
            else:
                types[key] |= of_others
    return types


def types_of_key(function: Function, key: str) -> set[str]:
    """Return the types that the argument `key` may have."""
    return function.argument_types.get(key, function.argument_types.get(None)) or set(TYPES)


def type_of(value: object) -> str:
    kinds = (str, float, int, bool, type(None), list, dict)
    return TYPES[kinds.index(type(value))]


def _asks_nothing(keyword: str, schema: Schema) -> bool:
    if keyword == "additionalItems" and not isinstance(schema.get("items"), list):
        return True
    if keyword == "unevaluatedProperties" and schema[keyword] is False:
        # A function takes no key that it does not list.
        return bool(schema.get("properties")) or "additionalProperties" in schema
    return schema[keyword] in _NEUTRAL.get(keyword, ())


def _has_discriminator(schema: Schema) -> bool:
    discriminator = schema.get("discriminator")
    return isinstance(discriminator, dict) and "propertyName" in discriminator


def _surely_fits(value: object, keyword: str, limit: Any) -> bool:
    """Return whether a value is known to satisfy one keyword of a schema."""
    kind = type_of(value)
    if keyword == "type":
        allowed = {name.lower() for name in ([limit] if isinstance(limit, str) else limit)}
        if isinstance(value, float) and value.is_integer():
            kind = "integer"
        return kind in allowed or (kind == "integer" and "number" in allowed)
    if isinstance(value, str):
        if keyword == "minLength":
            return bool(len(value) >= limit)
        if keyword == "maxLength":
            return bool(len(value) <= limit)
        return keyword != "pattern"
    if isinstance(value, int | float) and kind != "boolean":
        if keyword in _BOUNDS:
            return bool(_BOUNDS[keyword](value, limit))
        return keyword != "multipleOf"
    if kind == "array":
        return keyword not in ("items", "prefixItems", "minItems", "maxItems")
    if kind == "object":
        return keyword not in ("properties", "required", "additionalProperties")
    return True


def _constant(value: object) -> Schema:
    if isinstance(value, dict):
        properties = {key: {"const": inner} for key, inner in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": each} for each in value], "items": False}
    return {"type": type_of(value), "const": value}
