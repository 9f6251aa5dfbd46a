"""Writes out tools' schemas for a template that follows neither `$ref` nor `anyOf`.

Pydantic puts each nested model behind a `$ref`, and each optional field in an `anyOf`. A template
that reads only `type`, `enum`, `properties` and `items` would show such a field as empty. Only the
prompt changes: the grammar has the schema as it was given.
"""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

_Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_MOST_DEPTH = 32  # of schemas within schemas, past which no reference is followed
# A definition is always shown once. Its repeats may add this many times the schema's characters.
_MOST_GROWTH = 4
_LEAST_ALLOWANCE = 2048  # characters


def sample_tool(referred: str, optional: str) -> _Schema:
    """Return a tool with one of these words behind a `$ref`, and the other in an `anyOf`."""
    properties = {
        "a": {"$ref": "#/$defs/A"},
        "b": {"anyOf": [{"type": "string", "enum": [optional]}, {"type": "null"}]},
    }
    definitions = {"A": {"type": "string", "enum": [referred]}}
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    function = {"name": "sample", "description": "A sample.", "parameters": parameters}
    return {"type": "function", "function": function}


def written_out(tool: _Schema, references: bool, unions: bool) -> _Schema:
    """Return the tool without its `references`, or its `unions`, or both."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": written_out(tool["function"], references, unions)}
    schema = tool.get("parameters")
    if not isinstance(schema, dict):
        return tool
    if references:
        schema = _Inliner(schema).inline_root()
    if unions:
        schema = _without_unions(schema, is_root=True)
    return tool | {"parameters": schema}


class _Inliner:
    """Replaces the references in one schema by their targets."""

    def __init__(self, root: _Schema) -> None:
        self._root = root
        self._allowance = _LEAST_ALLOWANCE + _MOST_GROWTH * _size(root)
        self._sizes: dict[int, int] = {}  # of the targets that have been shown, by identity
        self._unshown = _size(root)  # Targets may lie within each other, so first uses count too.
        self._open = {id(root)}

    def inline_root(self) -> _Schema:
        own = {key: value for key, value in self._root.items() if key not in _DEFINITIONS}
        return self._inline(own, 0)

    def _inline(self, schema: _Schema, depth: int) -> _Schema:
        inlined = _map_inner(schema, lambda inner: self._inline(inner, depth + 1))
        reference = schema.get("$ref")
        target = self._target(reference) if isinstance(reference, str) else None
        if target is None:
            return inlined
        del inlined["$ref"]
        if id(target) in self._open or depth > _MOST_DEPTH or not self._afford(target):
            return _stand_in(target, str(reference), inlined)
        self._open.add(id(target))
        shown = self._inline(target, depth + 1)
        self._open.remove(id(target))
        return _merged(shown, inlined)

    def _afford(self, target: _Schema) -> bool:
        """Charge for showing the target, and return whether it may be shown."""
        if id(target) not in self._sizes and self._unshown > 0:
            self._sizes[id(target)] = _size(target)
            self._unshown -= self._sizes[id(target)]
            return True
        size = self._sizes.get(id(target))
        if size is None or size > self._allowance:
            return False
        self._allowance -= size
        return True

    def _target(self, reference: str) -> _Schema | None:
        start, *path = reference.split("/")
        target: object = self._root if start == "#" else None
        for step in path:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(target, dict):
                target = target.get(name)
            elif isinstance(target, list) and name.isdecimal() and len(name) < 10:
                target = next(iter(target[int(name) : int(name) + 1]), None)
            else:
                return None
        return target if isinstance(target, dict) else None


def _stand_in(target: _Schema, reference: str, beside: _Schema) -> _Schema:
    """Return a schema that only names the target, which is recursive or too large to repeat."""
    kind = target.get("type")
    if not isinstance(kind, str) or len(kind) > len("boolean"):
        kind = "object"
    name = reference.rpartition("/")[2].replace("#", "the arguments")
    schema = {"type": kind, "properties": {}} if kind == "object" else {"type": kind}
    return _described(schema | beside, f"It has the form of {name}.")


def _without_unions(schema: _Schema, is_root: bool = False) -> _Schema:
    keyword = next((key for key in (*_UNIONS, "allOf") if _schemas(schema.get(key))), None)
    if keyword is None:
        plain = _const_as_enum(_without_null_type(schema))
        return _map_inner(_with_details_in_words(plain), _without_unions)
    branches = _schemas(schema[keyword])
    rest = {key: value for key, value in schema.items() if key != keyword}
    if keyword == "allOf":
        return _without_unions(_merged(*branches, rest), is_root)
    others = [_const_as_enum(branch) for branch in branches if branch.get("type") != "null"]
    if len(others) < len(branches):
        rest["nullable"] = True
    if len(others) <= 1:
        return _without_unions(_merged(*others, rest), is_root)
    if is_root:  # A template shows only its properties, of which each branch requires other ones.
        return _without_unions(_merged(*(each | {"required": []} for each in others), rest), True)
    return _merged(_one_for_all(others), _without_unions(rest))


def _with_details_in_words(schema: _Schema) -> _Schema:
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
    written = json.dumps(details, ensure_ascii=False, default=str)
    return _described(rest, f"Its schema also has: {written}")


def _one_for_all(branches: list[_Schema]) -> _Schema:
    """Return one schema that tells of all the alternatives."""
    kinds = dict.fromkeys(str(branch.get("type", "any")) for branch in branches)
    schema: _Schema = {"type": " or ".join(kinds)}
    plain = all(branch.keys() <= {"type", "enum", "title"} for branch in branches)
    enums = [branch["enum"] for branch in branches if isinstance(branch.get("enum"), list)]
    if plain and not enums:
        return schema
    if plain and len(enums) == len(branches) and schema["type"] == "string":
        return schema | {"enum": [value for enum in enums for value in enum]}
    if schema["type"] == "object":
        schema["properties"] = {}
    # Unions inside stay as they are, since each level of quoting would double the backslashes.
    written = json.dumps(branches, ensure_ascii=False, default=str)
    return schema | {"description": f"One of: {written}"}


def _without_null_type(schema: _Schema) -> _Schema:
    """Rewrite a type such as `["object", "null"]`, if a template would miss what is inside."""
    kinds = schema.get("type")
    if not isinstance(kinds, list) or not schema.keys() & {"properties", "items", "enum"}:
        return schema
    others = [kind for kind in kinds if kind != "null"]
    if len(others) != 1:
        return schema
    return schema | {"type": others[0], "nullable": "null" in kinds}


def _const_as_enum(schema: _Schema) -> _Schema:
    if not isinstance(schema.get("const"), str):
        return schema
    rest = {key: value for key, value in schema.items() if key != "const"}
    return rest | {"type": "string", "enum": [schema["const"]]}


def _merged(*schemas: _Schema) -> _Schema:
    """Return one schema with all of their properties and descriptions. Otherwise the last wins."""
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


def _described(schema: _Schema, sentence: str) -> _Schema:
    return _merged({"description": sentence}, schema)


def _map_inner(schema: _Schema, change: Callable[[_Schema], _Schema]) -> _Schema:
    """Return a copy in which each schema directly inside has been changed."""

    def changed(value: object) -> object:
        if isinstance(value, list):
            return [change(each) if isinstance(each, dict) else each for each in value]
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", *_UNIONS}:
        copy[key] = changed(schema[key])
    if isinstance(schema.get("properties"), dict):
        copy["properties"] = {key: changed(inner) for key, inner in schema["properties"].items()}
    return copy


def _schemas(value: object) -> list[_Schema]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _size(schema: _Schema) -> int:
    return len(repr(schema))
