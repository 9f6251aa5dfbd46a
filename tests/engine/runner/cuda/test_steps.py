"""A graph holds what the host did once, so that may depend on nothing but the size of a step."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from triton.runtime import KernelInterface

from engine import Settings
from engine._models.loader import load_model, read_config
from engine._ops.cuda.device import CudaOps
from engine._ops.cuda.trial import variant
from engine._runner.cuda.dummy_run import DummyRun
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.steps import Steps
from engine._runner.cuda.streams import CudaStream

WAITS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "nonzero", "unique"}
WAITS |= {"unique_consecutive", "repeat_interleave", "tensor"}


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("qwen3_5", "gather_states"),
        ("qwen3_5_moe", "multiply"),
        ("qwen3_vl_moe", "route"),
        ("llama4", "route"),
        ("gemma4-experts", "route"),
        ("gemma4-e2b", "multiply"),
    ],
)
@torch.inference_mode()
def test_steps_of_one_size_launch_the_same_and_read_nothing_back(
    checkpoint, monkeypatch, kind, kernel
):
    calls = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            calls.append((function.__name__, variant(result)))
            return result

    def launcher(kernel, grid):
        def launch(*args, **options):
            values = [*args, *options.values()]
            numbers = [each for each in values if not isinstance(each, torch.Tensor)]
            calls.append((kernel.fn.__name__, grid, numbers))

        return launch

    def run(graphs, size, work):
        with Spy():
            work(size)

    ops = CudaOps("cpu", torch.bfloat16)
    ops.kernels.chunked_rule = lambda *mixed, initial_state, **_: (mixed[2], initial_state)
    settings = Settings(model=str(checkpoint(kind)))
    model = load_model(settings, read_config(settings), ops, lambda: None)
    decoder, width = model.decoder, model.family.embedding_width
    sampled, hidden = torch.zeros(8, dtype=torch.int32), ops.place(torch.zeros(8, decoder.width))
    steps = Steps(
        decoder,
        ops,
        CudaStream(ops.device),
        sampled_tokens=sampled,
        output_states=hidden,
        max_tokens=128,
        max_model_len=128,
        media_width=width,
    )
    steps.allocate(200)
    dummy_run = DummyRun(decoder.layout, 128, decoder.vocabulary, width)
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(Graphs, "run", run)

    def launched(rows, sequences):
        calls.clear()
        steps.run(dummy_run.step(rows, sequences, rows, 0))
        assert not WAITS & {name for name, *_ in calls}
        return calls.copy()

    assert launched(5, 5) == launched(8, 8) != launched(128, 1) == launched(99, 7)
    assert kernel in {name for name, *_ in calls}
