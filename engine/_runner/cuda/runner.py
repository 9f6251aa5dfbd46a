"""Launches a step without waiting for it, so that the host prepares the next meanwhile."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._api.settings import Settings
from engine._runner.cpu import Runner
from engine._runner.cuda.graphs import Graphs, capture_graph, graph_sizes
from engine._runner.cuda.sampling import Draw
from engine._scheduler.block_pool import BLOCK, blocks_for
from engine._scheduler.scheduler import Work
from engine._scheduler.sequence import PENDING, Flight, Sequence
from engine._scheduler.step_builder import lay_out


class CudaRunner(Runner):
    paced = False
    encoder_budget = 2048

    def _default_cache_bytes(self, settings: Settings) -> int:
        """What is left of our share once the weights are loaded, less room to work in."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        logits = settings.max_num_seqs * self.model.vocabulary * 48  # sorted and summed
        reserve = logits + total // 16
        return max(0, free - int(total * (1 - settings.gpu_memory_utilization)) - reserve)

    def _prepare(self, settings: Settings) -> None:
        device = self.ops.device
        self._caches = self._decoder.allocate_cache(self.blocks + 1)  # the last is for padding
        self._chosen = torch.zeros(settings.max_num_seqs, dtype=torch.int32, device=device)
        self._places: dict[Sequence, int] = {}  # in `_chosen`, which holds the last step's tokens
        most = min(settings.max_num_seqs, settings.max_num_batched_tokens, self.max_model_len)
        self._graphs = Graphs(
            self._all_logits,
            graph_sizes(most) if self._decoder.static and self.ops.capturable else [],
            blocks_for(self.max_model_len),
            padding_block=self.blocks,
            device=device,
        )
        self._warm_up(settings)
        self._graphs.capture(capture_graph(device), self.model.vocabulary)

    def _warm_up(self, settings: Settings) -> None:
        """Compiles each form of the kernels now, so that no request waits for that."""
        most = min(settings.max_num_batched_tokens, self.max_model_len, 512)
        for count in sorted({1, min(BLOCK, most), most}):
            rows = np.zeros((6, count), np.int32)
            rows[1] = np.arange(count)
            tables = np.arange(blocks_for(count), dtype=np.int32)[None]
            self._decoder.forward(self._send(rows), self._send(tables), self._caches)

    def _send(self, data: Tensor | NDArray[Any]) -> Tensor:
        """Through pinned memory, which torch does not reuse until the copy is done."""
        tensor = torch.as_tensor(data)
        if tensor.device.type == self.ops.device.type:
            return tensor
        return tensor.pin_memory().to(self.ops.device, non_blocking=True)

    def _fill_pending(self, rows: Tensor) -> Tensor:
        """An id of -1 - n stands for token n of the last step, which the host has not seen."""
        ids = rows[0]
        ids.copy_(torch.where(ids < 0, self._chosen[(-1 - ids).clamp(min=0)], ids))
        return rows

    def _all_logits(self, rows: Tensor, tables: Tensor) -> Tensor:
        hidden = self._decoder.forward(self._fill_pending(rows), tables, self._caches)
        return self._decoder.logits(hidden)

    def step(self, work: Work) -> Flight:
        batch = lay_out(work)
        for sequence, row in batch.last_rows.items():
            if sequence.tokens[-1] == PENDING:
                batch.rows[0, row] = -1 - self._places[sequence]
        count = batch.rows.shape[1]
        replay = count == len(batch.last_rows) and not batch.media and self._graphs.holds(count)
        host = self._graphs.pad(batch.rows, batch.tables) if replay else batch[:2]
        staged = self._send(np.concatenate([array.ravel() for array in host]))
        rows, tables = staged[: host[0].size].view(6, -1), staged[host[0].size :]
        tables = tables.view(host[1].shape)
        logits: Tensor | None
        if replay:
            logits = self._graphs.replay(rows, tables)[:count]
        else:
            logits = self._logits(batch, self._fill_pending(rows), tables)
        self._places = {sequence: place for place, sequence in enumerate(batch.last_rows)}
        if logits is None:
            return Flight({}, lingers=False)
        samplers = [sequence.sampler for sequence in batch.last_rows]
        draw = Draw(logits, samplers, self._send)
        self._chosen[: len(samplers)] = draw.tokens
        choices = {sequence: draw.choice(place) for sequence, place in self._places.items()}
        return Flight(choices, lingers=not any(sampler.needs_history for sampler in samplers))
