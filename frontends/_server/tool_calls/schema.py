"""Expands a function's JSON schema into branches, which each have one type or one value.

For example, `{"anyOf": [{"type": ["string", "null"]}, {"enum": [1, 2]}]}` has four branches: a
string, null, the constant 1 and the constant 2. The schemas inside an object or an array are
expanded later, when the grammar reaches them. A *path* says where a schema is in the request.

The expansion runs in the worker thread that reads the request.
"""

import operator
import time
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine import InvalidRequestError
from frontends._server.tool_calls.format import Function

Schema = dict[str, Any]
# This is a schema whose `type` is a single name, and its path in the request.
Branch = tuple[Schema, str]

MAX_PATH_LENGTH = 200  # A longer path is cut short in an error or a notice.
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_Subschema = Schema | bool
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Subschemas = Annotated[list[_Subschema], msgspec.Meta(min_length=1)]
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# These are the keywords that can be enforced, each with the type that its value must have.
_KEYWORD_TYPES = MappingProxyType(
    {
        "type": str | list[str],
        "nullable": bool,
        "const": Any,
        "enum": Annotated[list[Any], msgspec.Meta(min_length=1)],
        "properties": dict[str, _Subschema],
        "required": list[str],
        "additionalProperties": _Subschema,
        "items": _Subschema | list[_Subschema],
        "prefixItems": list[_Subschema],
        "allOf": Annotated[list[_Subschema], msgspec.Meta(min_length=1, max_length=1)],
        **dict.fromkeys(("anyOf", "oneOf"), _Subschemas),
        **dict.fromkeys(("$ref", "pattern", "format"), str),
        **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), _Count),
        **dict.fromkeys(NUMBER_KEYWORDS, float),
    }
)
_UNENFORCED_KEYWORDS = frozenset(
    {"uniqueItems", "contains", "propertyNames", "patternProperties", "not", "if", "dependencies"}
    | {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
    | {"minProperties", "maxProperties", "additionalItems", "$dynamicRef", "$recursiveRef"}
)
# With these values, such a keyword asks for nothing.
_NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "uniqueItems": (False,),
        "minProperties": (0,),
        "propertyNames": (True, {}, {"type": "string"}),
        **dict.fromkeys(
            ("additionalItems", "unevaluatedItems", "unevaluatedProperties"), (True, {})
        ),
    }
)
_BOUND_CHECKS = MappingProxyType(
    {
        "minimum": operator.ge,
        "maximum": operator.le,
        "exclusiveMinimum": operator.gt,
        "exclusiveMaximum": operator.lt,
    }
)
_ANNOTATIONS = ("title", "description", "default", "examples")
# The values of these keywords map names to schemas.
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
# The values of these keywords are schemas, or lists of them.
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_UNBOUNDED_LENGTH = 1 << 30  # No context holds this many characters or items.
_MAX_BRANCHES = 20_000  # References can multiply branches without end.
_TYPES_BY_CLASS = MappingProxyType(
    dict(zip((str, float, int, bool, type(None), list, dict), TYPES, strict=True))
)


class SchemaExpander:
    """An expander of one function's schemas, which tracks the keywords that are not enforced.

    It gives up once this thread's CPU time passes `deadline`.
    """

    def __init__(self, function: Function, deadline: float) -> None:
        self.function = function
        self.ignored: list[str] = []  # These are the paths of the keywords that are not enforced.
        self._remaining_branches = _MAX_BRANCHES
        self._deadline = deadline

    def report_unenforced(self, path: str) -> None:
        """Refuse the keyword at `path` if the function is strict, or else record it as ignored."""
        if self.function.strict:
            raise InvalidRequestError("this cannot be enforced", path[:MAX_PATH_LENGTH])
        self.ignored.append(path[:MAX_PATH_LENGTH])

    def check_budget(self) -> None:
        """Refuse the schema if it has taken too many branches or too much time."""
        if self._remaining_branches < 0 or time.thread_time() > self._deadline:
            raise InvalidRequestError("it is too large to compile", self.function.path)

    def expand(self, subschema: Schema | bool, path: str) -> list[Branch]:
        """Return the branches of a schema. It has none if no value fits it."""
        self._remaining_branches -= 1
        self.check_budget()
        if subschema is False:
            return []
        schema = {} if subschema is True else self._enforceable_keywords(subschema, path)
        nullable = schema.pop("nullable", False)
        null_branches = [({"type": "null"}, path)] if nullable else []

        if "$ref" in schema:
            target, target_path = self._resolve(schema.pop("$ref"), path)
            return self._expand_merged(schema, target, target_path) + null_branches
        # An `allOf` that gets here has only one schema, so it can be read as the others are.
        for keyword in ("allOf", "anyOf", "oneOf"):
            if keyword in schema:
                branches = []
                for index, option in enumerate(schema.pop(keyword)):
                    branches += self._expand_merged(schema, option, f"{path}.{keyword}[{index}]")
                return branches + null_branches
        if "const" in schema or "enum" in schema:
            return self._expand_constants(schema, path, nullable) + null_branches
        return self._expand_types(schema, path) + null_branches

    def _expand_constants(self, schema: Schema, path: str, nullable: bool) -> list[Branch]:
        """Return a branch for each value of `const` or `enum`.

        Only the values are enforced, so each other keyword that a value may break is reported.
        """
        values = [schema["const"]] if "const" in schema else schema["enum"]
        self._remaining_branches -= len(values)
        self.check_budget()
        if "const" in schema and "enum" in schema and schema["const"] not in schema["enum"]:
            self.report_unenforced(f"{path}.enum")
        values_to_check = [value for value in values if value is not None or not nullable]
        for keyword, limit in schema.items():
            if not all(_surely_fits(value, keyword, limit) for value in values_to_check):
                self.report_unenforced(f"{path}.{keyword}")
        return [(_constant_schema(value), path) for value in values]

    def _expand_types(self, schema: Schema, path: str) -> list[Branch]:
        """Return a branch for each type that the schema allows."""
        types = _type_names(schema.get("type", TYPES))
        if not types or not set(types) <= set(TYPES):
            self.report_unenforced(f"{path}.type")
            types = list(TYPES)
        return [(schema | {"type": name}, path) for name in dict.fromkeys(types)]

    def _expand_merged(self, outer: Schema, inner: Schema | bool, path: str) -> list[Branch]:
        """Return the branches of `inner`, with the keywords of the schema that contains it.

        Where the two disagree on a keyword, the inner one wins and the keyword is reported.
        """
        if inner is True:
            return self.expand(outer, path)
        if inner is False:
            return self.expand(False, path)
        merged = outer | inner
        for key in sorted(outer.keys() & inner.keys()):
            if key == "required" and isinstance(inner[key], list):
                merged[key] = outer[key] + inner[key]
            elif outer[key] != inner[key]:
                self.report_unenforced(f"{path}.{key}")
                if key == "properties" and isinstance(inner[key], dict):
                    merged[key] = outer[key] | inner[key]
        return self.expand(merged, path)

    def _enforceable_keywords(self, schema: Schema, path: str) -> Schema:
        """Return a copy of the schema with only the keywords that are valid and can be enforced."""
        kept = {}
        for key, value in schema.items():
            if key in _KEYWORD_TYPES:
                try:
                    msgspec.convert(value, _KEYWORD_TYPES[key])
                    kept[key] = value
                except msgspec.ValidationError:
                    self.report_unenforced(f"{path}.{key}")
            elif key in _UNENFORCED_KEYWORDS and not _asks_nothing(key, schema):
                self.report_unenforced(f"{path}.{key}")
        for min_key, max_key in (("minLength", "maxLength"), ("minItems", "maxItems")):
            # Schema generators write the largest integer where they mean no bound.
            if kept.get(max_key, 0) > _UNBOUNDED_LENGTH:
                del kept[max_key]
            if kept.get(min_key, 0) > kept.get(max_key, _UNBOUNDED_LENGTH):
                self.report_unenforced(f"{path}.{min_key}")
                del kept[min_key]
        # `oneOf` is read as `anyOf`, which differs if its branches overlap.
        if "oneOf" in kept and not _has_discriminator(schema):
            self.report_unenforced(f"{path}.oneOf")
        return kept

    def _resolve(self, reference: str, path: str) -> tuple[Schema | bool, str]:
        """Return the schema that a `$ref` points to, and its path. A broken one allows anything."""
        root, *segments = reference.split("/")
        target: object = self.function.schema if root == "#" else None
        for segment in segments:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            name = segment.replace("~1", "/").replace(
                "~0", "~"
            )  # These are JSON Pointer's escapes.
            target = target.get(name) if isinstance(target, dict) else None
        if isinstance(target, dict | bool):
            return target, ".".join([self.function.path, *segments])
        self.report_unenforced(f"{path}.$ref")
        return True, path


def without_annotations(schema: Any, depth: int = 16) -> Any:
    """Return a schema, or a list of them, without the keywords that only describe it.

    Descriptions are most of a large set of tools, and would use up the limit on a grammar's size.
    Those more than `depth` levels down are kept.
    """
    if depth == 0:
        return schema
    if isinstance(schema, list):
        return [without_annotations(item, depth - 1) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    for key in kept.keys() & _INNER_SCHEMAS:
        kept[key] = without_annotations(kept[key], depth - 1)
    for key in kept.keys() & _NAMED_SCHEMAS:
        if isinstance(kept[key], dict):
            kept[key] = {
                name: without_annotations(inner, depth - 1) for name, inner in kept[key].items()
            }
    return kept


def argument_types(function: Function, deadline: float) -> dict[str | None, set[str]]:
    """Return the types that each listed argument may have, and under None, those of any other."""
    expander = SchemaExpander(function, deadline)

    def types_of(schema: Schema | bool, path: str) -> set[str]:
        return {branch["type"] for branch, _ in expander.expand(schema, path)}

    branches = expander.expand(function.schema, function.path)
    objects = [(schema, path) for schema, path in branches if schema["type"] == "object"]
    listed_keys = {key for schema, _ in objects for key in schema.get("properties", {})}
    types_by_key = {key: set[str]() for key in (None, *listed_keys)}
    for schema, path in objects:
        properties = schema.get("properties", {})
        additional_types = types_of(schema.get("additionalProperties", not properties), path)
        for key, types in types_by_key.items():
            if key in properties:
                types.update(types_of(properties[key], path))
            else:
                types.update(additional_types)
    return types_by_key


def types_of_key(function: Function, key: str) -> set[str]:
    """Return the types that the argument `key` may have."""
    unlisted_types = function.argument_types.get(None)
    return function.argument_types.get(key, unlisted_types) or set(TYPES)


def type_of(value: object) -> str:
    """Return JSON Schema's name for the type of a decoded value."""
    return _TYPES_BY_CLASS[type(value)]


def _type_names(type_keyword: str | Iterable[str]) -> list[str]:
    """Return the value of a `type` keyword as a list of names in lower case."""
    if isinstance(type_keyword, str):
        return [type_keyword.lower()]
    return [name.lower() for name in type_keyword]


def _asks_nothing(keyword: str, schema: Schema) -> bool:
    """Return whether a keyword that is not enforced would make no difference in this schema."""
    if keyword == "additionalItems" and not isinstance(schema.get("items"), list):
        return True
    if keyword == "unevaluatedProperties" and schema[keyword] is False:
        # A function takes no key that it does not list.
        return bool(schema.get("properties")) or "additionalProperties" in schema
    return schema[keyword] in _NEUTRAL_VALUES.get(keyword, ())


def _has_discriminator(schema: Schema) -> bool:
    discriminator = schema.get("discriminator")
    return isinstance(discriminator, dict) and "propertyName" in discriminator


def _surely_fits(value: object, keyword: str, limit: Any) -> bool:
    """Return whether a value is known to satisfy one keyword of a schema."""
    json_type = type_of(value)
    if keyword == "type":
        allowed = _type_names(limit)
        if isinstance(value, float) and value.is_integer():
            json_type = "integer"
        return json_type in allowed or (json_type == "integer" and "number" in allowed)
    if isinstance(value, str):
        if keyword == "minLength":
            return bool(len(value) >= limit)
        if keyword == "maxLength":
            return bool(len(value) <= limit)
        return keyword != "pattern"
    if isinstance(value, int | float) and not isinstance(value, bool):
        if keyword in _BOUND_CHECKS:
            return bool(_BOUND_CHECKS[keyword](value, limit))
        return keyword != "multipleOf"
    if json_type == "array":
        return keyword not in ("items", "prefixItems", "minItems", "maxItems")
    if json_type == "object":
        return keyword not in ("properties", "required", "additionalProperties")
    return True


def _constant_schema(value: object) -> Schema:
    """Return a schema that only this value fits. An object or an array is spelt out in parts."""
    if isinstance(value, dict):
        return {
            "type": "object",
            "properties": {key: {"const": inner} for key, inner in value.items()},
            "required": list(value),
            "additionalProperties": False,
        }
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": item} for item in value], "items": False}
    return {"type": type_of(value), "const": value}
