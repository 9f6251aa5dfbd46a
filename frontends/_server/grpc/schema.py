"""Builds message classes from the files in `schemas/`, so that no generated code is kept.

It reads only what those files use: top-level messages and enums, `oneof`, `map`, `optional` and
`repeated`. Each file gets a descriptor pool of its own, so a client library's copy of the same
names can be imported beside it.
"""

import re
from collections.abc import Iterator
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pool, message_factory, struct_pb2
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)


def load(package: str, name: str) -> Any:
    """A namespace of the file's message classes."""
    text = (files(package) / f"{name}.proto").read_text()
    file = FileDescriptorProto(name=f"{name}.proto", syntax="proto3")
    words = iter(re.findall(r"[\w./]+|}", re.sub(r"//.*", "", text)))
    for word in words:
        if word == "syntax":
            next(words)
        elif word == "package":
            file.package = next(words)
        elif word == "import":
            file.dependency.append(next(words))
        elif word == "enum":
            enum = file.enum_type.add(name=next(words))
            for value in _block(words):
                enum.value.add(name=value, number=int(next(words)))
        elif word == "message":
            _read_message(file.message_type.add(name=next(words)), words)
        else:
            raise SyntaxError(f"{file.name}: unexpected {word!r}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    messages = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{n: message_factory.GetMessageClass(m) for n, m in messages.items()})


def _block(words: Iterator[str]) -> Iterator[str]:
    return iter(words.__next__, "}")


def _read_message(message: DescriptorProto, words: Iterator[str]) -> None:
    optional = []
    for word in _block(words):
        if word == "oneof":
            message.oneof_decl.add(name=next(words))
            for kind in _block(words):
                field = _add(message, kind, next(words), int(next(words)))
                field.oneof_index = len(message.oneof_decl) - 1
        elif word == "map":
            key, value, name = next(words), next(words), next(words)
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            _add(entry, key, "key", 1)
            _add(entry, value, "value", 2)
            field = _add(message, entry.name, name, int(next(words)))
            field.label = field.LABEL_REPEATED
        else:
            kind = next(words) if word in ("optional", "repeated") else word
            field = _add(message, kind, next(words), int(next(words)))
            if word == "repeated":
                field.label = field.LABEL_REPEATED
            elif word == "optional":
                optional.append(field)
    for field in optional:  # each is a oneof of its own, and those must follow the real ones
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{field.name}")


def _add(message: DescriptorProto, kind: str, name: str, number: int) -> FieldDescriptorProto:
    field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
    if kind.islower():
        field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    return field
