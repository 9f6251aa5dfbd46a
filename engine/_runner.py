"""Runs the model: a step of the decoder, or a tile through a tower. Scheduler thread only."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from engine._blocks import BLOCK, blocks_for
from engine._errors import StartupError
from engine._results import ModelInfo
from engine._sampling import Logits
from engine._scheduler import Work
from engine._sequence import Sequence, Tile
from engine._settings import Settings
from engine.models import Model, load_model
from engine.ops import Batch, Ops, fastest_ops

_MAX_BLOCKS = 1 << 18  # bounds the bookkeeping for a model whose blocks are tiny


def use_torch_threads(count: int, default: int) -> None:
    """Set torch's thread count for this thread, leaving `default` for threads yet to start."""
    torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
    torch.set_num_threads(count)
    other = threading.Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()


@contextmanager
def open_runner(
    settings: Settings, threads: int, tick: Callable[[], None], pause: Callable[[], None]
) -> Iterator["Runner"]:
    """Load the model on this thread.

    `tick` is called before each weight, and `pause` before each layer of a tower. Both may raise.
    """
    use_torch_threads(threads, default=threads)
    with torch.inference_mode(), closing(fastest_ops(threads)) as ops:
        yield Runner(load_model(settings.model, ops, tick, pause), ops, settings)


class Runner:
    def __init__(self, model: Model, ops: Ops, settings: Settings) -> None:
        self.model = model
        self.ops = ops
        self.blocks = min(settings.kv_cache_memory_bytes // model.decoder.block_bytes, _MAX_BLOCKS)
        self.cache_tokens = self.blocks * BLOCK
        self.max_model_len = self._fit_context(settings.max_model_len)
        self._caches = model.decoder.allocate_cache(self.blocks)

    def _fit_context(self, wanted: int | None) -> int:
        """Any one request must fit the cache alone, or preemption could not make room for it."""
        context, room = self.model.context, self.cache_tokens
        if wanted and wanted > context:
            raise StartupError(f"max_model_len: {wanted} is more than the model's {context}")
        if (wanted or BLOCK) > room:
            needed = blocks_for(wanted or BLOCK) * self.model.decoder.block_bytes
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
            device="cpu",
            dtype="float32",
            kernels=self.ops.name,
            kv_cache_tokens=self.cache_tokens,
        )

    @staticmethod
    def is_device_error(error: Exception) -> bool:
        """After one of these, nothing on the device can be trusted."""
        return isinstance(error, torch.AcceleratorError)

    def encode(self, tile: Tile) -> Tensor:
        embeddings = self.model.family.encode(tile.modality, tile.tensors)
        if len(embeddings) != tile.tokens or not embeddings.isfinite().all():
            raise ValueError("the tower's output is not finite, or not of the expected length")
        return embeddings

    def step(self, work: Work) -> list[tuple[Sequence, Logits]]:
        """Compute the tokens, and give the next logits of each sequence that has caught up."""
        decoder = self.model.decoder
        ids: list[int] = []
        positions: list[int] = []
        media: list[tuple[list[int], Tensor]] = []
        last_rows: dict[Sequence, int] = {}
        tables = np.zeros((len(work), max(len(s.blocks) for s, _ in work)), np.int32)
        for table, (sequence, count) in zip(tables, work, strict=True):
            start, end = sequence.computed, sequence.computed + count
            for span in sequence.spans:
                if rows := span.rows(start, end):
                    assert span.embeddings is not None
                    places = [len(ids) + at - start for at in span.positions[rows]]
                    media.append((places, span.embeddings[rows]))
            ids += sequence.tokens[start:end]
            positions += range(start, end)
            table[: len(sequence.blocks)] = sequence.blocks
            if count == sequence.behind:
                last_rows[sequence] = len(ids) - 1

        x = decoder.embed(torch.tensor(ids))
        for places, embeddings in media:
            x[places] = embeddings
        where = torch.tensor(positions, dtype=torch.int32)
        sequences = np.arange(len(work), dtype=np.int32).repeat([count for _, count in work])
        batch = Batch(
            where, torch.from_numpy(sequences), torch.from_numpy(tables), *decoder.rope(where)
        )
        hidden = decoder.forward(x, batch, self._caches)
        if not last_rows:
            return []
        if len(last_rows) < len(ids):
            hidden = hidden[list(last_rows.values())]
        return list(zip(last_rows, decoder.logits(hidden).numpy(), strict=True))
