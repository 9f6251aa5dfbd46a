"""Rewrites tools' schemas for a template that follows neither `$ref` nor `anyOf`.

Pydantic puts each nested model behind a `$ref`, and each optional field in an `anyOf`. A template
that reads only `type`, `enum`, `properties` and `items` would show such a field as empty. So, where
`#/$defs/Unit` is `{"type": "string", "enum": ["cm", "in"]}`:

    sent:   {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}
    shown:  {"type": "string", "enum": ["cm", "in"], "nullable": true}

Only the prompt changes: the grammar has the schema as it was sent. This runs in a text worker.
"""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import msgspec

_Schema = dict[str, Any]
_Tool = dict[str, Any]

_COMBINING_KEYWORDS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", *_COMBINING_KEYWORDS}
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_MAX_DEPTH = 32  # No reference is followed in a schema that lies deeper within others.
# A definition is always shown once. Its repeats may add this many times the schema's characters,
# and a fixed number of characters more.
_MAX_GROWTH = 4
_EXTRA_REPEAT_LENGTH = 2048


class HiddenKeywords(msgspec.Struct, frozen=True, kw_only=True):
    """Says which parts of a schema a template does not show."""

    references: bool  # It hides what is behind a `$ref`.
    unions: bool  # It hides what is in an `anyOf`.


def sample_tool(in_reference: str, in_union: str) -> _Tool:
    """Return a tool with one of these words behind a `$ref`, and the other in an `anyOf`."""
    properties = {
        "a": {"$ref": "#/$defs/A"},
        "b": {"anyOf": [{"type": "string", "enum": [in_union]}, {"type": "null"}]},
    }
    definitions = {"A": {"type": "string", "enum": [in_reference]}}
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    function = {"name": "sample", "description": "A sample.", "parameters": parameters}
    return {"type": "function", "function": function}


def simplify_tool(tool: _Tool, hidden: HiddenKeywords) -> _Tool:
    """Return the tool with a schema that does without the hidden keywords."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": simplify_tool(tool["function"], hidden)}
    schema = tool.get("parameters")
    if not isinstance(schema, dict):
        return tool
    if hidden.references:
        schema = _Inliner(schema).inline_root()
    if hidden.unions:
        schema = _without_unions(schema, is_root=True)
    return tool | {"parameters": schema}


class _Inliner:
    """Replaces the references in one schema by their targets, within a bound on its growth.

    Targets are known by their `id()`, as several references may spell the path to one.
    """

    def __init__(self, root: _Schema) -> None:
        self._root = root
        root_length = _length(root)
        # Targets may lie within each other, so even their first uses need a budget.
        self._first_use_budget = root_length
        self._repeat_budget = _EXTRA_REPEAT_LENGTH + _MAX_GROWTH * root_length
        self._shown_lengths: dict[int, int] = {}
        self._being_inlined = {id(root)}

    def inline_root(self) -> _Schema:
        """Return the schema with its references replaced, and without its definitions."""
        root = {key: value for key, value in self._root.items() if key not in _DEFINITION_KEYWORDS}
        return self._inline(root, 0)

    def _inline(self, schema: _Schema, depth: int) -> _Schema:
        inlined = _map_subschemas(schema, lambda subschema: self._inline(subschema, depth + 1))
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return inlined
        target = self._resolve(reference)
        if target is None:
            return inlined
        del inlined["$ref"]
        is_recursive = id(target) in self._being_inlined
        if is_recursive or depth > _MAX_DEPTH:
            return _stand_in(target, reference, inlined)
        if not self._try_charge(target):
            return _stand_in(target, reference, inlined)
        self._being_inlined.add(id(target))
        inlined_target = self._inline(target, depth + 1)
        self._being_inlined.remove(id(target))
        return _merged(inlined_target, inlined)

    def _try_charge(self, target: _Schema) -> bool:
        """Charge a budget for showing the target, and return whether it may be shown."""
        length = self._shown_lengths.get(id(target))
        if length is None:
            if self._first_use_budget <= 0:
                return False
            length = _length(target)
            self._shown_lengths[id(target)] = length
            self._first_use_budget -= length
            return True
        if length > self._repeat_budget:
            return False
        self._repeat_budget -= length
        return True

    def _resolve(self, reference: str) -> _Schema | None:
        """Return the schema that a JSON pointer such as `#/$defs/A` names, if there is one."""
        start, *path = reference.split("/")
        if start != "#":
            return None
        target: object = self._root
        for segment in path:
            name = unquote(segment).replace("~1", "/").replace("~0", "~")
            is_index = name.isdecimal() and len(name) < 10
            if isinstance(target, dict):
                target = target.get(name)
            elif isinstance(target, list) and is_index and int(name) < len(target):
                target = target[int(name)]
            else:
                return None
        return target if isinstance(target, dict) else None


def _stand_in(target: _Schema, reference: str, sibling_keywords: _Schema) -> _Schema:
    """Return a schema that only names the target, which is recursive or too large to repeat."""
    type_name = target.get("type")
    if not isinstance(type_name, str) or len(type_name) > len("boolean"):  # No type is longer.
        type_name = "object"
    schema: _Schema = {"type": type_name}
    if type_name == "object":
        schema["properties"] = {}
    _, _, name = reference.rpartition("/")
    name = name.replace("#", "the arguments")
    return _with_sentence(schema | sibling_keywords, f"It has the form of {name}.")


def _without_unions(schema: _Schema, is_root: bool = False) -> _Schema:
    """Return the schema with each `anyOf`, `oneOf` and `allOf` folded into plain keywords."""
    keyword = _combining_keyword(schema)
    if keyword is None:
        schema = _without_null_type(schema)
        schema = _const_as_enum(schema)
        schema = _with_details_in_description(schema)
        return _map_subschemas(schema, _without_unions)

    branches = _schemas_in(schema[keyword])
    rest = {key: value for key, value in schema.items() if key != keyword}
    if keyword == "allOf":
        return _without_unions(_merged(*branches, rest), is_root)
    alternatives = [_const_as_enum(branch) for branch in branches if branch.get("type") != "null"]
    if len(alternatives) < len(branches):
        rest["nullable"] = True
    if len(alternatives) <= 1:
        return _without_unions(_merged(*alternatives, rest), is_root)
    if is_root:
        # A template shows only the root's properties, of which each branch requires other ones.
        all_optional: list[_Schema] = [branch | {"required": []} for branch in alternatives]
        return _without_unions(_merged(*all_optional, rest), is_root=True)
    return _merged(_summarise_alternatives(alternatives), _without_unions(rest))


def _combining_keyword(schema: _Schema) -> str | None:
    """Return the first of `anyOf`, `oneOf` and `allOf` under which the schema has branches."""
    for keyword in _COMBINING_KEYWORDS:
        if _schemas_in(schema.get(keyword)):
            return keyword
    return None


def _with_details_in_description(schema: _Schema) -> _Schema:
    """Move what such a template has no place for into the description.

    That is a tuple's items, a mapping's values, and a constant or an enum that is not of strings.
    """
    details: _Schema = {key: schema[key] for key in ("prefixItems", "const") if key in schema}
    if "enum" in schema and schema.get("type") != "string":
        details["enum"] = schema["enum"]
    if isinstance(schema.get("additionalProperties"), dict):
        details["additionalProperties"] = schema["additionalProperties"]
    rest = {key: value for key, value in schema.items() if key not in details}
    if rest.get("type") == "object":
        rest.setdefault("properties", {})  # Otherwise its other keywords would pass for fields.
    if not details:
        return rest
    details_json = json.dumps(details, ensure_ascii=False, default=str)
    return _with_sentence(rest, f"Its schema also has: {details_json}")


def _summarise_alternatives(alternatives: list[_Schema]) -> _Schema:
    """Return one schema for all alternatives. What its keywords cannot say, it describes."""
    distinct_types = dict.fromkeys(str(branch.get("type", "any")) for branch in alternatives)
    schema: _Schema = {"type": " or ".join(distinct_types)}
    all_simple = all(branch.keys() <= {"type", "enum", "title"} for branch in alternatives)
    enums = [branch["enum"] for branch in alternatives if isinstance(branch.get("enum"), list)]
    if all_simple and not enums:
        return schema
    if all_simple and len(enums) == len(alternatives) and schema["type"] == "string":
        return schema | {"enum": [value for enum in enums for value in enum]}
    if schema["type"] == "object":
        schema["properties"] = {}
    # Unions inside stay as they are, since each level of quoting would double the backslashes.
    alternatives_json = json.dumps(alternatives, ensure_ascii=False, default=str)
    return schema | {"description": f"One of: {alternatives_json}"}


def _without_null_type(schema: _Schema) -> _Schema:
    """Rewrite a type such as `["object", "null"]`, if a template would miss what is inside."""
    types = schema.get("type")
    if not isinstance(types, list) or schema.keys().isdisjoint(("properties", "items", "enum")):
        return schema
    non_null_types = [type_name for type_name in types if type_name != "null"]
    if len(non_null_types) != 1:
        return schema
    return schema | {"type": non_null_types[0], "nullable": "null" in types}


def _const_as_enum(schema: _Schema) -> _Schema:
    """Rewrite a constant string as an enum of one value."""
    if not isinstance(schema.get("const"), str):
        return schema
    rest = {key: value for key, value in schema.items() if key != "const"}
    return rest | {"type": "string", "enum": [schema["const"]]}


def _merged(*schemas: _Schema) -> _Schema:
    """Return one schema with all of their properties, required names and descriptions.

    The descriptions are joined from the last to the first. For any other keyword, the last wins.
    """
    merged: _Schema = {}
    properties: _Schema = {}
    required: list[object] = []
    descriptions = []
    for schema in schemas:
        merged |= schema
        if isinstance(schema.get("properties"), dict):
            properties |= schema["properties"]
        if isinstance(schema.get("required"), list):
            required += schema["required"]
        if schema.get("description"):
            descriptions.append(str(schema["description"]))
    if properties:
        merged["properties"] = properties
    if required:
        merged["required"] = list(dict.fromkeys(map(str, required)))
    if descriptions:
        merged["description"] = " ".join(dict.fromkeys(reversed(descriptions)))
    return merged


def _with_sentence(schema: _Schema, sentence: str) -> _Schema:
    """Return the schema with the sentence at the end of its description."""
    return _merged({"description": sentence}, schema)


def _map_subschemas(schema: _Schema, transform: Callable[[_Schema], _Schema]) -> _Schema:
    """Return a copy in which each schema directly inside has been transformed."""

    def transform_value(value: object) -> object:
        if isinstance(value, list):
            return [transform(item) if isinstance(item, dict) else item for item in value]
        if isinstance(value, dict):
            return transform(value)
        return value

    result = dict(schema)
    for keyword in schema.keys() & _SUBSCHEMA_KEYWORDS:
        result[keyword] = transform_value(schema[keyword])
    properties = schema.get("properties")
    if isinstance(properties, dict):
        result["properties"] = {name: transform_value(value) for name, value in properties.items()}
    return result


def _schemas_in(value: object) -> list[_Schema]:
    """Return the schemas in a list, or none if the value is no list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _length(schema: _Schema) -> int:
    """Return roughly how many characters the schema takes in a prompt."""
    return len(repr(schema))
