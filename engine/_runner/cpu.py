"""Runs the model: a step of the decoder, or tiles through a tower. Scheduler thread only."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._api.errors import InvalidRequestError, StartupError
from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.decoder import Decoder
from engine._models.loader import Model, load_model
from engine._ops.fastest import fastest_ops
from engine._ops.reference import Ops
from engine._scheduler.block_pool import BLOCK, blocks_for
from engine._scheduler.scheduler import Work
from engine._scheduler.sequence import Flight, Tile
from engine._scheduler.step_builder import HostBatch, lay_out

_MAX_BLOCKS = 1 << 18  # bounds the bookkeeping for a model whose blocks are tiny


def use_torch_threads(count: int, default: int) -> None:
    """Set torch's thread count for this thread, leaving `default` for threads yet to start."""
    torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
    torch.set_num_threads(count)
    other = threading.Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()


def runner_for(ops: Ops) -> type["Runner"]:
    if ops.device.type == "cpu":
        return Runner
    from engine._runner.cuda.runner import CudaRunner

    return CudaRunner


@contextmanager
def open_runner(
    settings: Settings, threads: int, tick: Callable[[], None], pause: Callable[[], None]
) -> Iterator["Runner"]:
    """Load the model on this thread.

    `tick` is called before each weight, and `pause` before each layer of a tower. Both may raise.
    """
    use_torch_threads(threads, default=threads)
    with torch.inference_mode(), closing(fastest_ops(settings, threads)) as ops:
        kind = runner_for(ops)
        yield kind(load_model(settings, ops, tick, pause if kind.paced else tick), ops, settings)


class Runner:
    """For the CPU, where a tile takes seconds and a step ends before the next begins."""

    paced = True  # steps are sized by the clock, and run inside a tower's pauses
    encoder_budget = 0  # embeddings that one call of the tower may give; always at least a tile

    def __init__(self, model: Model, ops: Ops, settings: Settings) -> None:
        self.model = model
        self.ops = ops
        self.blocks = 0
        self.max_model_len = settings.max_model_len or model.context
        if model.decoder is not None:
            self._decoder: Decoder = model.decoder
            size = settings.kv_cache_memory_bytes or self._default_cache_bytes(settings)
            self.blocks = min(size // self._decoder.block_bytes, _MAX_BLOCKS)
            self.max_model_len = self._fit_context(settings.max_model_len)
            self._prepare(settings)

    def _default_cache_bytes(self, settings: Settings) -> int:
        return 2 << 30

    def _prepare(self, settings: Settings) -> None:
        self._caches = self._decoder.allocate_cache(self.blocks)

    def _fit_context(self, wanted: int | None) -> int:
        """Any one request must fit the cache alone, or preemption could not make room for it."""
        context, room = self.model.context, self.blocks * BLOCK
        if wanted and wanted > context:
            raise StartupError(f"max_model_len: {wanted} is more than the model's {context}")
        if (wanted or BLOCK) > room:
            needed = blocks_for(wanted or BLOCK) * self._decoder.block_bytes
            raise StartupError(
                f"kv_cache_memory_bytes: {wanted or BLOCK} tokens of context need {needed} bytes"
            )
        if not wanted and room < context:
            logging.getLogger("foveal").warning(
                "The context is %d tokens, not the model's %d. See kv_cache_memory_bytes.",
                room,
                context,
            )
        return wanted or min(context, room)

    def info(self) -> ModelInfo:
        model, family = self.model, self.model.family
        return ModelInfo(
            folder=model.identity,
            model_type=family.config.model_type,
            architectures=tuple(family.config.architectures or ()),
            vocab_size=model.vocabulary,
            max_model_len=self.max_model_len,
            eos_token_ids=tuple(sorted(model.eos)),
            bos_token_id=family.tokenizer.bos_token_id,
            pad_token_id=family.tokenizer.pad_token_id,
            placeholder_token_ids=dict(family.embedding_tokens),
            sampling=dict(model.sampling),
            tool_call_format=model.tool_call_format,
            device=self.ops.device.type,
            dtype=str(self.ops.dtype).removeprefix("torch."),
            kernels=self.ops.name,
            kv_cache_tokens=self.blocks * BLOCK,
        )

    @staticmethod
    def is_device_error(error: Exception) -> bool:
        """After one of these, nothing on the device can be trusted."""
        return isinstance(error, torch.AcceleratorError)

    def _send(self, data: Tensor | NDArray[Any]) -> Tensor:
        """To the device."""
        return torch.as_tensor(data)

    def _send_input(self, tensor: Tensor) -> Tensor:
        tensor = self._send(tensor)
        return tensor.to(self.ops.dtype) if tensor.is_floating_point() else tensor

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        inputs = [{name: self._send_input(t) for name, t in x.tensors.items()} for x in tiles]
        # Kept on the host, where any number of waiting and running requests can hold them.
        embeddings, counts = self.model.family.encode(inputs).cpu(), [t.tokens for t in tiles]
        if len(embeddings) != sum(counts):
            raise ValueError("the tower's output is not of the expected length")
        if not embeddings.abs().max() <= self.model.largest_embedding:
            raise InvalidRequestError("the tower's output for this media is out of range")
        # Copies, or one cached tile would keep the memory of the whole batch.
        return [embeddings] if len(tiles) == 1 else [t.clone() for t in embeddings.split(counts)]

    def step(self, work: Work) -> Flight:
        """Compute the tokens, and choose the next of each sequence that has caught up."""
        batch = lay_out(work)
        logits = self._logits(batch, self._send(batch.rows), self._send(batch.tables))
        rows = () if logits is None else logits.numpy()
        pairs = zip(batch.last_rows, rows, strict=True)
        return Flight({s: partial(s.sampler.choose, row) for s, row in pairs}, lingers=False)

    def _logits(self, batch: HostBatch, rows: Tensor, tables: Tensor) -> Tensor | None:
        media = [(self._send(places), self._send_input(values)) for places, values in batch.media]
        if len(media) > 1:
            media = [(torch.cat([m[0] for m in media]), torch.cat([m[1] for m in media]))]
        hidden = self._decoder.forward(rows, tables, self._caches, media)
        if not batch.last_rows:
            return None
        if len(batch.last_rows) < len(hidden):
            hidden = hidden[self._send(torch.tensor(list(batch.last_rows.values())))]
        return self._decoder.logits(hidden)
