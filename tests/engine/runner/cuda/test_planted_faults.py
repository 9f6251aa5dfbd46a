"""Faults that only a GPU shows, planted in the engine. The simulated device names each."""

from contextlib import nullcontext, suppress

import pytest
import torch

from bench.harness.cards import CARDS
from bench.harness.inputs import user
from engine import EngineError
from engine._models.general import placement, traced_forward
from engine._models.towers.qwen import QwenTower
from engine._ops.cuda.kernels import TritonKernels
from engine._runner.cuda import encoder, sampling, steps, streams
from tests.engine.asking import Gate, greedy, image, until_idle
from tests.engine.gpu import ask_about_everything

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


async def abort_in_mid_step(engine, monkeypatch):
    """Its embeddings are then freed while the step that reads them is in flight."""
    gate = Gate(monkeypatch, steps.Steps, "run")
    async with engine.stream(user(image(5), "What? " * 30), greedy()):
        await gate.reached()
    gate.open()
    await until_idle(engine)


def leave_a_weight_on_the_host(monkeypatch):
    load = QwenTower.__init__

    def planted(tower, *args):
        load(tower, *args)
        tower._frequencies = tower._frequencies.cpu()

    monkeypatch.setattr(QwenTower, "__init__", planted)


def share_one_pinned_buffer_among_steps(monkeypatch):
    monkeypatch.setattr(steps, "_NUM_STAGING_SLOTS", 1)


def do_not_wait_for_the_tower(monkeypatch):
    monkeypatch.setattr(encoder, "wait_for_device", lambda: None)
    monkeypatch.setattr(encoder.StreamEncoder, "_refuse_out_of_range", accept_all_embeddings)


def accept_all_embeddings(encoder, tiles, parts, magnitudes):
    """Without this, the magnitudes that have not arrived would get the image refused."""
    return {tile.mm_hash: part for tile, part in zip(tiles, parts, strict=True)}


def read_back_in_a_step(monkeypatch):
    forward = steps.Steps._forward

    def planted(self, size):
        int(self._sampled_tokens[0])
        return forward(self, size)

    monkeypatch.setattr(steps.Steps, "_forward", planted)


def read_samples_without_waiting(monkeypatch):
    read = sampling._read_samples
    monkeypatch.setattr(
        sampling, "_read_samples", lambda _, *rest: read(streams._CompletedEvent(), *rest)
    )


def do_not_record_the_stream(monkeypatch):
    monkeypatch.setattr(streams.CudaStream, "borrow", lambda stream, tensor: tensor)


def free_a_graphs_input(monkeypatch):
    capture = steps.Steps.capture

    def planted(self):
        capture(self)
        self._media_embeddings = [torch.zeros_like(self._media_embeddings[0])]

    monkeypatch.setattr(steps.Steps, "capture", planted)


def pass_a_strided_operand(monkeypatch):
    swiglu = TritonKernels.swiglu
    monkeypatch.setattr(TritonKernels, "swiglu", lambda ops, x, *_: swiglu(ops, x.T.contiguous().T))


def read_back_behind_a_general_tower(monkeypatch):
    """Its sizes go to the device, and it does not pause before it reads them."""
    monkeypatch.setenv("FOVEAL_MODEL_IMPL", "general")
    monkeypatch.setattr(
        traced_forward,
        "stays_on_host",
        lambda name, tensor: name != "image_grid_thw" and not tensor.is_floating_point(),
    )
    monkeypatch.setattr(placement, "_may_block", lambda *_: False)


@pytest.mark.parametrize(
    ("plant", "violation"),
    [
        (None, None),
        (leave_a_weight_on_the_host, "all of its tensors to be on one device"),
        (share_one_pinned_buffer_among_steps, "pinned memory was rewritten"),
        (do_not_wait_for_the_tower, "two streams use a tensor"),
        (read_back_in_a_step, "not permitted while a graph is captured"),
        (read_samples_without_waiting, "nobody waited for the last copy"),
        (do_not_record_the_stream, "freed while another stream uses it"),
        (free_a_graphs_input, "memory that has been freed"),
        (pass_a_strided_operand, "gets a strided tensor"),
        (read_back_behind_a_general_tower, "blocks the scheduler thread"),
    ],
)
async def test_a_planted_fault_is_named(checkpoint, simulator, small_gpu_engine, plant, violation):
    model = checkpoint("qwen3_vl")
    settings = {"max_num_seqs": 4, "num_speculative_tokens": 0, "encoder_cache_bytes": 0}
    with simulator.simulate(CARDS["h100"]) as gpu, pytest.MonkeyPatch.context() as monkeypatch:
        if plant:
            plant(monkeypatch)
        with suppress(EngineError) if plant else nullcontext():
            async with small_gpu_engine(model, **settings) as engine:
                await ask_about_everything(engine)
                await abort_in_mid_step(engine, monkeypatch)
    if plant:
        assert any(violation in message for message in gpu.violations), gpu.violations
    else:
        assert not gpu.violations
