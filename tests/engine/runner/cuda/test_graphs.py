"""A rank whose graphs fail must not leave the others in a sum that it will never join."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from engine import StartupError
from engine._ops.device import DeviceOps
from engine._ops.ranks import Ranks
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.streams import CudaStream


def test_ranks_stop_together_if_the_graph_of_one_is_wrong(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def start(rank):
        ops, ranks = DeviceOps(), Ranks(rank, 2)
        group = distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=10))
        ranks.connect(group, group)
        stream = CudaStream(ops.device)
        stream.recorder = lambda: lambda work: lambda: work() + rank  # wrong on rank 1 alone
        graphs = Graphs("steps", ops, stream, ranks)
        with pytest.raises(StartupError, match="size 2 differs from an eager run"):
            graphs.capture([2, 1], lambda size: ranks.all_reduce(torch.ones(size)), lambda *_: None)
        return ranks.all_reduce(torch.ones(3)).tolist()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(start, range(2))) == [[2, 2, 2]] * 2
