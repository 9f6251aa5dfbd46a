"""Shares out a GPU's memory, and tells the user what to change when there is too little.

The weights and the largest step come first, as nothing runs without them. The KV cache then gets
its floor. The towers fit into the rest, and the KV cache takes what they leave. That is less than
the floor only where the towers need the difference to take an image of a usual size at all.

The scheduler thread runs this at start-up, as does each follower.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.decoder import Decoder
from engine._models.loader import Model
from engine._runner.capacity import kv_bytes_needed, longest_context

_FLOOR_TOKENS = 16384
_MIN_CONTEXT = 2048  # Below this, a default start-up fails rather than serve a useless context.
_RESERVE_BYTES = 512 << 20  # This covers the graphs' own state, logprobs and fragmentation.


class EncoderPlan(msgspec.Struct, frozen=True):
    """The bytes that the towers get, and the image for which they were measured."""

    graphs: int = 0
    activations: int = 0
    embeddings: int = 0  # This is the encoder cache, or one image's embeddings if they are larger.
    image_tokens: int = 0
    max_image_tokens: int | None = None  # It is set if the model's largest image does not fit.

    @property
    def total(self) -> int:
        """Return all the bytes that the towers take."""
        return self.graphs + self.activations + self.embeddings


class MemoryPlan(msgspec.Struct, frozen=True):
    """The uses of a GPU's memory, in bytes. The KV cache gets what the rest leave of `total`."""

    total: int
    unused: int  # `gpu_memory_utilization` leaves this much alone.
    external: int  # The CUDA context and other processes take this much.
    weights: int
    step_buffers: int = 0
    step_activations: int = 0
    encoder: EncoderPlan = EncoderPlan()

    @property
    def working(self) -> int:
        """Return the bytes that the steps, the towers and the reserve take together."""
        return self.step_buffers + self.step_activations + self.encoder.total + _RESERVE_BYTES

    @property
    def available(self) -> int:
        """Return the bytes that nothing in the plan has taken yet."""
        taken = self.external + self.weights + self.working
        return max(0, self.total - self.unused - taken)

    def table(self, kv_cache_bytes: int, kv_cache_tokens: int) -> str:
        """Return the plan as a table for the log, without its rows of zero bytes."""
        encoder = self.encoder
        rows = {
            "CUDA context and other processes": self.external,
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
    num_tokens = max(_FLOOR_TOKENS, settings.max_model_len or 0)
    return kv_bytes_needed(num_tokens, model, settings)


def check_kv_cache(model: Model, settings: Settings, plan: MemoryPlan, available: int) -> None:
    """Raise a `StartupError` if that many bytes are less than the KV cache must have."""
    requested_bytes = settings.kv_cache_memory_bytes
    if requested_bytes:
        if requested_bytes > available:
            raise StartupError(
                f"kv_cache_memory_bytes: {_gib(requested_bytes)} do not fit in the "
                f"{_gib(available)} that the model leaves of the GPU's memory; lower it, or leave "
                "it out"
            )
        return
    fitting_len = longest_context(model, settings, available)
    required_len = min(settings.max_model_len or _MIN_CONTEXT, model.info.max_model_len)
    if fitting_len >= required_len:
        return
    shortage = (
        f"the GPU has KV cache for {fitting_len} tokens, and needs {required_len}. Of the "
        f"{_gib(plan.total - plan.unused)} that gpu_memory_utilization allows, the weights take "
        f"{_gib(plan.weights)}, the driver and other processes {_gib(plan.external)}, and steps, "
        f"towers and a reserve {_gib(plan.working)}"
    )
    remedies = []
    if settings.gpu_memory_utilization < 1:
        remedies.append("raise gpu_memory_utilization")
    if fitting_len:
        remedies.append(f"set max_model_len={fitting_len}")
    if _could_use_fp8_cache(model, settings) and 2 * fitting_len >= required_len:
        remedies.append("set kv_cache_dtype=fp8")
    if not settings.encoder_cache_items:
        remedies.append("lower encoder_cache_bytes")
    remedies.append("lower max_num_batched_tokens or max_num_seqs")
    blamed_setting = "model"
    if settings.max_model_len and fitting_len:
        blamed_setting = "max_model_len"
    advice = _format_remedies(settings, remedies, model.decoder)
    raise StartupError(f"{blamed_setting}: {shortage}; {advice}")


def advice_for_larger_images(model: Model, settings: Settings) -> str:
    """Return the changes of settings that would leave the towers more memory."""
    remedies = ["raise gpu_memory_utilization"]
    if _could_use_fp8_cache(model, settings):
        remedies.append("set kv_cache_dtype=fp8")
    remedies.append("set a smaller kv_cache_memory_bytes")
    return _join_alternatives(remedies)


@contextmanager
def explaining_out_of_memory(
    settings: Settings, what: str, remedies: list[str], decoder: Decoder | None = None
) -> Iterator[None]:
    """Turn an out-of-memory error into a `StartupError` that names `what` and the remedies.

    Pass the `decoder` if it is loaded, so that no remedy is one that it refuses.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)  # They would keep the tensors allocated so far.
        advice = _format_remedies(settings, ["stop other processes on the GPU", *remedies], decoder)
        raise StartupError(f"model: the GPU has too little memory for {what}; {advice}") from error


def _could_use_fp8_cache(model: Model, settings: Settings) -> bool:
    takes_fp8_cache = model.decoder is not None and model.decoder.takes_fp8_cache
    return takes_fp8_cache and settings.kv_cache_dtype == "auto"


def _format_remedies(
    settings: Settings, specific_remedies: list[str], decoder: Decoder | None
) -> str:
    """List the given remedies, and then those that make the weights smaller."""
    remedies = list(specific_remedies)
    if settings.dtype == "float32":
        remedies.append("set dtype=bfloat16")
    if settings.quantization is None:
        remedies.append("set quantization=fp8")
    remedies.append("use a 4-bit checkpoint")
    if decoder is None or decoder.takes_tensor_parallelism:
        remedies.append("raise tensor_parallel_size")
    return _join_alternatives(remedies)


def _join_alternatives(remedies: list[str]) -> str:
    return f"{', '.join(remedies[:-1])}, or {remedies[-1]}"


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB"
