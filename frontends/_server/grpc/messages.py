"""Protobuf messages: their classes, and their repeated fields as lists."""

from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages
from grpc_tools import protoc

from engine import InvalidRequestError


def load_proto(package: str, name: str) -> Any:
    """The classes of the package's `<name>.proto`, compiled now so that no generated code is kept.

    Each file gets a descriptor pool of its own, so a client library's copy of the same names can
    be imported beside it.
    """
    with TemporaryDirectory() as folder:
        compiled = Path(folder, name)
        paths = (f"-I{files(package)}", f"-I{files('grpc_tools') / '_proto'}")
        if protoc.main(["protoc", *paths, "--include_imports", f"-o{compiled}", f"{name}.proto"]):
            raise ImportError(f"protoc cannot compile {name}.proto")
        classes = GetMessages(FileDescriptorSet.FromString(compiled.read_bytes()).file)
    return SimpleNamespace(**{kind.DESCRIPTOR.name: kind for kind in classes.values()})


def bounded(values: Collection[Any], name: str, most: int = 16384) -> list[Any]:
    """A message can hold a hundred million values, and listing them would hold the GIL."""
    if len(values) > most:
        raise InvalidRequestError(f"has {len(values):,} values; the limit is {most:,}", name)
    return list(values)
