"""Compiles protobuf message classes on import, and reads repeated fields on any thread."""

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
    """Compile the package's `<name>.proto`, and return a namespace of its message classes.

    Compiling at run time means that no generated code is kept. Each file gets a descriptor pool of
    its own, so a client library's copy of the same names can be imported beside it.
    """
    with TemporaryDirectory() as folder:
        compiled = Path(folder, name)
        command = [
            "protoc",
            f"-I{files(package)}",
            f"-I{files('grpc_tools') / '_proto'}",
            "--include_imports",
            f"-o{compiled}",
            f"{name}.proto",
        ]
        exit_code = protoc.main(command)
        if exit_code != 0:
            raise ImportError(f"protoc cannot compile {name}.proto")
        descriptors = FileDescriptorSet.FromString(compiled.read_bytes())
    classes = GetMessages(descriptors.file).values()
    return SimpleNamespace(**{cls.DESCRIPTOR.name: cls for cls in classes})


def bounded_list(values: Collection[Any], name: str, limit: int = 16384) -> list[Any]:
    """Return the repeated field `name` as a list, or refuse it if it has over `limit` values.

    A message can hold a hundred million values, and listing them would hold the GIL.
    """
    if len(values) > limit:
        raise InvalidRequestError(f"has {len(values):,} values; the limit is {limit:,}", name)
    return list(values)
