"""Carries messages between two ranks, each as a msgpack header and then the bytes of its tensors.

A tile or its embeddings can take hundreds of megabytes. Gloo sends them from the tensor's own
memory without the GIL, where serialising them would hold up the thread that launches steps.

The scheduler thread sends the steps itself. Every other send and receive has a background thread.
"""

from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._models.towers.tiles import Tensors

_GLOO_TAG = 0


class _Header(msgspec.Struct, array_like=True):
    """A message, with the name, dtype and shape of each tensor that follows it."""

    message: msgspec.Raw
    tensors: list[tuple[str, str, list[int]]]


class Channel:
    """A gloo group that carries messages. For each peer, one thread sends and one receives.

    Both get a `RuntimeError` if the peer has gone.
    """

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(
        self, ranks: Iterable[int], message: msgspec.Struct, tensors: Tensors | None = None
    ) -> None:
        """Block until each rank has the message. Tensors on a GPU are first copied to the host."""
        host_tensors = []
        tensor_specs = []
        for name, tensor in (tensors or {}).items():
            host_tensors.append(tensor.cpu().contiguous())
            dtype_name = str(tensor.dtype).removeprefix("torch.")
            tensor_specs.append((name, dtype_name, list(tensor.shape)))
        header = _Header(msgspec.Raw(msgspec.msgpack.encode(message)), tensor_specs)
        header_data = torch.frombuffer(bytearray(msgspec.msgpack.encode(header)), dtype=torch.uint8)
        header_size = torch.tensor([len(header_data)])
        pieces = [header_size, header_data, *host_tensors]
        for rank in ranks:
            transfers = [self._group.send([_as_bytes(piece)], rank, _GLOO_TAG) for piece in pieces]
            for transfer in transfers:
                transfer.wait()

    def receive(self, rank: int, message_type: Any) -> tuple[Any, dict[str, Tensor]]:
        """Wait for that rank's next message, which is of that type. Return it and its tensors."""
        header_size = self._receive_tensor(rank, [1], torch.int64)
        header_data = self._receive_tensor(rank, [int(header_size)], torch.uint8)
        header = msgspec.msgpack.decode(header_data.numpy().data, type=_Header)
        tensors = {}
        for name, dtype_name, shape in header.tensors:
            tensors[name] = self._receive_tensor(rank, shape, getattr(torch, dtype_name))
        message = msgspec.msgpack.decode(header.message, type=message_type)
        return message, tensors

    def _receive_tensor(self, rank: int, shape: list[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        self._group.recv([_as_bytes(tensor)], rank, _GLOO_TAG).wait()
        return tensor


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Outbox:
    """A queue of messages for one peer. A thread of its own calls `run` to send them in order."""

    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel = channel
        self._rank = rank
        self._queue: SimpleQueue[tuple[msgspec.Struct, Tensors | None] | None] = SimpleQueue()

    def put(self, message: msgspec.Struct, tensors: Tensors | None = None) -> None:
        """Queue a message without waiting. Its tensors must not change any more."""
        self._queue.put((message, tensors))

    def close(self) -> None:
        """Make `run` return once it has sent the messages that are already queued."""
        self._queue.put(None)

    def run(self) -> None:
        """Send messages until the outbox is closed."""
        while self._send_next():
            pass

    def _send_next(self) -> bool:
        """Send the next message, or return False if the outbox is closed.

        This is a call of its own so that no tensor is held while the thread waits.
        """
        entry = self._queue.get()
        if entry is None:
            return False
        message, tensors = entry
        self._channel.send([self._rank], message, tensors)
        return True
