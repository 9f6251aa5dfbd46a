import pytest
import torch

from engine._ops.cpu.device import CpuOps
from engine._ops.cpu.variants import fastest_variant
from engine._ops.operands import Batch
from engine._ops.paging import KVSpec


@pytest.fixture
def run():
    ops = CpuOps(1, fastest_variant(allows_bf16=False))
    zeros, angles = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 1)
    batches, caches = [Batch(zeros, zeros, zeros[None], angles, angles)], []
    yield ops, lambda layers, x: ops.kernels.run(layers, [x], batches, caches)
    ops.close()


def test_a_recorded_step_is_replayed_on_new_inputs(run):
    (ops, run), calls = run, []

    def layers(inputs, batches, caches):
        calls.append(1)
        return ops.kernels.swiglu(ops.kernels.swiglu(*inputs))

    for x in torch.randn(3, 2, 8):
        assert torch.equal(run(layers, x), ops.kernels.swiglu(ops.kernels.swiglu(x)))
    assert len(calls) == 1
    ops.allocate_cache([KVSpec(1, 2)], 1)
    run(layers, x)
    assert len(calls) == 2


@pytest.mark.parametrize("between", [lambda x: x * 2, lambda x: x.mul_(2), torch.relu])
def test_a_torch_call_between_two_ops_is_refused(run, between):
    ops, run = run
    x = torch.randn(2, 8)
    with pytest.raises(RuntimeError, match="may call only ops"):
        run(lambda x, *_: ops.kernels.swiglu(between(ops.kernels.swiglu(*x))), x)
    torch.testing.assert_close(ops.kernels.swiglu(x), torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
