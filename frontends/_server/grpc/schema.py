"""Builds message classes from a `.proto` file with protoc, so that no generated code is kept."""

from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessages
from grpc_tools import protoc


def load(package: str, name: str) -> Any:
    """A namespace of the messages in the package's `<name>.proto`.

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
