"""How a GPU's memory is shared out, and what to tell the user when it is too little.

The weights and the largest step come first, as nothing runs without them. The KV cache then gets
its floor. The towers fit into the rest, and the KV cache takes what they leave. That is less than
the floor only where the towers need the difference to take an image of a usual size at all.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.loader import Model
from engine._runner.capacity import kv_bytes_needed, longest_context

_FLOOR_TOKENS = 16384
_LEAST_CONTEXT = 2048  # below this, a default start-up fails rather than serve a useless context
_RESERVE_BYTES = 512 << 20  # for the graphs' own state, log-probabilities and fragmentation


class EncoderPlan(msgspec.Struct, frozen=True):
    """The bytes that the towers get, and the image for which they were measured."""

    graphs: int = 0
    activations: int = 0
    embeddings: int = 0  # on the device: the encoder cache, or if that is smaller, one image's
    image_tokens: int = 0
    max_image_tokens: int | None = None  # set if the model's largest image does not fit

    @property
    def total(self) -> int:
        return self.graphs + self.activations + self.embeddings


class MemoryPlan(msgspec.Struct, frozen=True):
    """Bytes of the GPU's memory. The KV cache gets what the other fields leave of `total`."""

    total: int
    unused: int  # what `gpu_memory_utilization` leaves alone
    others: int  # the CUDA context, and other processes
    weights: int
    step_buffers: int = 0
    step_activations: int = 0
    encoder: EncoderPlan = EncoderPlan()

    @property
    def working(self) -> int:
        """The steps, the towers and the reserve take this many bytes together."""
        return self.step_buffers + self.step_activations + self.encoder.total + _RESERVE_BYTES

    @property
    def left(self) -> int:
        taken = self.others + self.weights + self.working
        return max(0, self.total - self.unused - taken)

    def table(self, kv_cache_bytes: int, kv_cache_tokens: int) -> str:
        encoder = self.encoder
        rows = {
            "CUDA context and other processes": self.others,
            "Weights": self.weights,
            "Buffers of steps and of sampling": self.step_buffers,
            "Activations of the largest step": self.step_activations,
            "CUDA graphs of the tower": encoder.graphs,
            f"Activations of an image of {encoder.image_tokens} tokens": encoder.activations,
            "Encoder cache": encoder.embeddings,
            "Reserve": _RESERVE_BYTES,
            "KV cache": kv_cache_bytes,
        }
        rows["Unused"] = self.total - sum(rows.values())
        rows["Total"] = self.total
        width = max(map(len, rows))
        lines = [f"  {name:{width}} {size / 2**20:8,.0f}" for name, size in rows.items() if size]
        lines.append(f"KV cache: {kv_cache_tokens} tokens")
        return "\n".join(["GPU memory plan, in MiB:", *lines])


def kv_cache_floor(model: Model, settings: Settings) -> int:
    """Return the bytes that the KV cache is given before the towers get any."""
    if model.decoder is None:
        return 0
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes
    return kv_bytes_needed(max(_FLOOR_TOKENS, settings.max_model_len or 0), model, settings)


def check_kv_cache(model: Model, settings: Settings, plan: MemoryPlan, available: int) -> None:
    """Raise a `StartupError` if that many bytes are less than the KV cache must have."""
    if wanted := settings.kv_cache_memory_bytes:
        if wanted > available:
            raise StartupError(
                f"kv_cache_memory_bytes: {_gib(wanted)} do not fit in the {_gib(available)} that "
                "the model leaves of the GPU's memory; lower it, or leave it out"
            )
        return
    context = longest_context(model, settings, available)
    least = min(settings.max_model_len or _LEAST_CONTEXT, model.info.max_model_len)
    if context >= least:
        return
    shortage = (
        f"the GPU has KV cache for {context} tokens, and needs {least}. Of the "
        f"{_gib(plan.total - plan.unused)} that gpu_memory_utilization allows, the weights take "
        f"{_gib(plan.weights)}, the driver and other processes {_gib(plan.others)}, and steps, "
        f"towers and a reserve {_gib(plan.working)}"
    )
    cures = []
    if settings.gpu_memory_utilization < 1:
        cures.append("raise gpu_memory_utilization")
    if context:
        cures.append(f"set max_model_len={context}")
    if settings.kv_cache_dtype == "auto" and 2 * context >= least:
        cures.append("set kv_cache_dtype=fp8")
    if not settings.encoder_cache_items:
        cures.append("lower encoder_cache_bytes")
    cures.append("lower max_num_batched_tokens or max_num_seqs")
    name = "max_model_len" if settings.max_model_len and context else "model"
    raise StartupError(f"{name}: {shortage}; {_cures(settings, cures)}")


@contextmanager
def explaining_out_of_memory(settings: Settings, what: str, cures: list[str]) -> Iterator[None]:
    """Turn the GPU's running out of memory into a `StartupError` that names `what` and cures."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # or the error would keep the tensors so far
        advice = _cures(settings, ["stop other processes on the GPU", *cures])
        raise StartupError(f"model: the GPU has too little memory for {what}; {advice}") from error


def _cures(settings: Settings, first: list[str]) -> str:
    """List the given cures, and then those that make the weights smaller."""
    cures = list(first)
    if settings.dtype == "float32":
        cures.append("set dtype=bfloat16")
    if settings.quantization is None:
        cures.append("set quantization=fp8")
    cures.append("use a 4-bit checkpoint")
    return f"{', '.join(cures)}, or raise tensor_parallel_size"


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
