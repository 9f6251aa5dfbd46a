"""Messages between two ranks: a msgpack header, and then the bytes of each tensor.

A tile or its embeddings can take hundreds of megabytes. Gloo sends them from the tensor's own
memory without the GIL, where serialising them would hold up the thread that launches steps.
"""

from collections.abc import Iterable
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._models.towers.tiles import Tensors


class _Header(msgspec.Struct, array_like=True):
    message: msgspec.Raw
    tensors: list[tuple[str, str, list[int]]]  # the name, dtype and shape of each


class Channel:
    """One thread sends to a peer, and one receives from it.

    Both get a `RuntimeError` if the peer has gone.
    """

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(
        self, ranks: Iterable[int], message: msgspec.Struct, tensors: Tensors | None = None
    ) -> None:
        """Block until each rank has the message. Tensors on a GPU are first copied to the host."""
        on_host = {name: each.cpu().contiguous() for name, each in (tensors or {}).items()}
        described = [
            (name, str(each.dtype).removeprefix("torch."), list(each.shape))
            for name, each in on_host.items()
        ]
        header = _Header(msgspec.Raw(msgspec.msgpack.encode(message)), described)
        data = torch.frombuffer(bytearray(msgspec.msgpack.encode(header)), dtype=torch.uint8)
        pieces = [torch.tensor([len(data)]), data, *on_host.values()]
        for rank in ranks:
            transfers = [self._group.send([_bytes(each)], rank, 0) for each in pieces]
            for transfer in transfers:
                transfer.wait()

    def receive(self, rank: int, kind: Any) -> tuple[Any, dict[str, Tensor]]:
        """Return the peer's next message, which is of that type, and its tensors."""
        size = self._receive(rank, [1], torch.int64)
        data = self._receive(rank, [int(size)], torch.uint8)
        header = msgspec.msgpack.decode(data.numpy().data, type=_Header)
        tensors = {
            name: self._receive(rank, shape, getattr(torch, dtype))
            for name, dtype, shape in header.tensors
        }
        return msgspec.msgpack.decode(header.message, type=kind), tensors

    def _receive(self, rank: int, shape: list[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        self._group.recv([_bytes(tensor)], rank, 0).wait()
        return tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Outbox:
    """Sends to one peer, in order, on a thread of its own, which runs `run`."""

    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel = channel
        self._rank = rank
        self._queue: SimpleQueue[tuple[msgspec.Struct, Tensors | None] | None] = SimpleQueue()

    def put(self, message: msgspec.Struct, tensors: Tensors | None = None) -> None:
        """Return at once. The tensors must not change any more."""
        self._queue.put((message, tensors))

    def close(self) -> None:
        self._queue.put(None)

    def run(self) -> None:
        """Send until `close`."""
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
