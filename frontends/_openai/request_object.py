"""Converts a request's JSON to typed structs, and applies the rule for unknown fields.

At any depth, a field is honoured, refused with a 400, or named in `x-ignored-fields`. This runs
wherever the request is read: on the event loop for a small body, and else in a worker thread.
"""

import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec import inspect

from engine import Unsupported, ignored_fields
from frontends._server.errors import typed
from frontends._server.notices import current_notices
from frontends._server.numbers import whole_numbers

_type_info = functools.cache(inspect.type_info)


class RequestObject(msgspec.Struct, frozen=True):
    """An object in a request, whose subclass lists the fields that are honoured.

    `read_as` refuses those in `unsupported`, and applies the rule for unknown fields to the rest.
    """

    unsupported: ClassVar[Mapping[str, Unsupported]] = MappingProxyType({})


class _ObjectWithExtraKeys(NamedTuple):
    path: str
    value: dict[str, Any]
    struct: type[RequestObject]


def read_as(
    value: object, expected: Any, path: str = "", other_fields: Collection[str] = ()
) -> Any:
    """Return `value` as the type `expected`, and report each `RequestObject`'s unknown fields.

    A null counts as a field that is left out. `path` is the value's path in the request, and
    `other_fields` are further fields of the outermost object, which are read elsewhere.
    """
    extras: list[_ObjectWithExtraKeys] = []
    pruned = _prune(value, _type_info(expected), path, extras)
    result = typed(pruned, expected, path)
    # This comes after `typed`, as a wrong `type` is the cause of the keys that come with it.
    for extra in extras:
        known = set(extra.struct.__struct_fields__)
        if extra.path == path:
            known.update(other_fields)
        unsupported = extra.struct.unsupported
        unknown = ignored_fields(extra.value, known, unsupported, extra.path.lstrip("."))
        current_notices().add_unknown(unknown)
    return result


def _prune(
    value: Any, expected: inspect.Type, path: str, extras: list[_ObjectWithExtraKeys]
) -> Any:
    """Return the value without its nulls and unknown keys, and with integers for whole floats.

    Each object that had unknown keys is added to `extras`. A value of the wrong type is left as
    it is, for `typed` to refuse.
    """
    if isinstance(expected, inspect.IntType) and isinstance(value, float):
        return whole_numbers(value)
    if isinstance(expected, inspect.UnionType):
        for member_type in expected.types:
            value = _prune(value, member_type, path, extras)
        return value
    if isinstance(expected, inspect.CollectionType) and isinstance(value, list):
        if not isinstance(expected.item_type, inspect.StructType):
            return value
        return [
            _prune(item, expected.item_type, f"{path}[{index}]", extras)
            for index, item in enumerate(value)
        ]
    if isinstance(expected, inspect.StructType) and isinstance(value, dict):
        assert issubclass(expected.cls, RequestObject)
        field_types = {field.name: field.type for field in expected.fields}
        if not value.keys() <= field_types.keys():
            extras.append(_ObjectWithExtraKeys(path, value, expected.cls))
        return {
            key: _prune(inner, field_types[key], f"{path}.{key}", extras)
            for key, inner in value.items()
            if key in field_types and inner is not None
        }
    return value
