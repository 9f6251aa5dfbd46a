"""Tensors travel between ranks as they are, and the thread that launches steps sends none."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from engine._runner.ranks import follower
from engine._runner.ranks.channel import Channel, Outbox
from engine._runner.ranks.messages import Cancel, EncodeResult


@pytest.fixture
def channels(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def connect(rank):
        return Channel(distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=30)))

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(connect, range(2)))


def test_tensors_of_any_type_and_layout_arrive(channels):
    tensors = {
        "strided": torch.arange(24, dtype=torch.uint8).view(2, 3, 4).permute(2, 0, 1),
        "bf16": torch.randn(3, 5).bfloat16()[1:],
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    with ThreadPoolExecutor(1) as thread:
        thread.submit(channels[0].send, [1], Cancel("key"), tensors)
        message, received = channels[1].receive(0, Cancel)
    assert message == Cancel("key")
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_reporting_embeddings_neither_copies_them_nor_waits_for_the_peer(channels):
    copied_on = []

    class Watched(torch.Tensor):
        def cpu(self):
            copied_on.append(threading.current_thread())
            return self.as_subclass(torch.Tensor)

    embeddings, outbox = torch.randn(50, 8), Outbox(channels[1], 0)
    sender = threading.Thread(target=outbox.run)
    sender.start()
    follower._report_results(
        outbox, {"a": embeddings.as_subclass(Watched), "b": RuntimeError("no")}
    )
    outbox.close()
    message, received = channels[0].receive(1, EncodeResult)
    sender.join()
    assert message.errors == {"b": (False, "no")} and received["a"].equal(embeddings)
    assert copied_on == [sender]
