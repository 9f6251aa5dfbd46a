"""Holds a model's LoRA adapters on its device, and selects those of each forward pass.

The scheduler thread runs it, as does each other rank. Once the model has loaded, any thread may
call `AdapterStore.match`.

An adapter is known by a number, counted from 1. No number is given twice, so neither a recorded
step nor a slot can take one adapter for another.
"""

from collections.abc import Callable, Mapping

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine._api.settings import Settings
from engine._models.adapters.graph_slots import SLOTS, GraphSlots
from engine._models.adapters.matmul import LoraMatmul, Selection
from engine._models.adapters.peft_files import LoraPair, looks_like_tower, refusal
from engine._ops.device import DeviceOps
from engine._ops.operands import LoraRows

_SLOT_CHANNELS = 128  # These hold eight adapters of rank 16.
_CHANNEL_ALIGNMENT = 8  # A GPU's fastest matmuls need it.


class AdapterWeights(msgspec.Struct, frozen=True):
    """An adapter's pairs on the host, by the names that the layers have for their modules."""

    decoder: dict[str, LoraPair]
    towers: dict[str, LoraPair]  # The projectors are among these.


class AdapterStore:
    """Knows every matmul that an adapter may change, and gives each its adapters.

    `name_of` gives the checkpoint's name for a stored weight, or None if that is left out.
    `is_decoders` says whether such a name belongs to the decoder.
    """

    def __init__(
        self,
        settings: Settings,
        ops: DeviceOps,
        name_of: Callable[[str], str | None],
        is_decoders: Callable[[str], bool],
    ) -> None:
        self.settings = settings
        self._ops = ops
        self._name_of = name_of
        self._is_decoders = is_decoders
        self._decoder_matmuls: list[LoraMatmul] = []
        self._tower_matmuls: list[LoraMatmul] = []
        self._shapes: dict[str, tuple[int, ...]] = {}  # Each module has its weight's shape.
        self._skipped_prefixes: tuple[str, ...] = ()
        self._lora_ranks: dict[int, int] = {}  # Each adapter of the decoder has its largest rank.
        self._slots: GraphSlots | None = None
        self.selected: tuple[int, ...] = ()  # The decoder uses these adapters now.
        self.num_changes = 0  # A recorded step with adapters is valid until this grows.
        # These are apart because steps run while a tower is paused.
        self._step_selection = Selection()
        self._tower_selection = Selection()

    def new_matmul(
        self,
        modules: Mapping[str, int],
        input_shape: tuple[int, ...],
        *,
        order: Tensor | None,
        columns: slice | None,
        is_tower: bool,
    ) -> LoraMatmul:
        """Return the adapters' part of a `Linear` that is being loaded."""
        selection = self._tower_selection if is_tower else self._step_selection
        matmuls = self._tower_matmuls if is_tower else self._decoder_matmuls
        matmul = LoraMatmul(
            self._ops,
            selection,
            modules=modules,
            input_shape=input_shape,
            order=order,
            columns=columns,
        )
        matmuls.append(matmul)
        for module, num_outputs in modules.items():
            self._shapes[module] = (num_outputs, *input_shape)
        return matmul

    def skip(self, prefix: str) -> None:
        """Let adapters change the modules with this prefix, on which no answer depends."""
        self._skipped_prefixes += (prefix,)

    def match(self, name: str, stored_pairs: Mapping[str, LoraPair]) -> AdapterWeights:
        """Return an adapter's pairs for the parts that are loaded, or raise `StartupError`."""
        weights = AdapterWeights(decoder={}, towers={})
        for stored_module, (lora_a, lora_b) in stored_pairs.items():
            weight_name = self._name_of(f"{stored_module}.weight")
            if weight_name is None or weight_name.startswith(self._skipped_prefixes):
                continue
            is_decoders = self._is_decoders(weight_name)
            if is_decoders and self.settings.encode_only:
                continue
            is_towers = not is_decoders and looks_like_tower(weight_name)
            if is_towers and self.settings.language_model_only:
                continue
            module = weight_name.removesuffix(".weight")
            self._check_shape(name, module, (len(lora_b), *lora_a.shape[1:]))
            pairs = weights.decoder if is_decoders else weights.towers
            if module in pairs:
                raise refusal(name, f"changes {module} twice, under two names")
            pairs[module] = (lora_a, lora_b)
        return weights

    def _check_shape(self, name: str, module: str, shape: tuple[int, ...]) -> None:
        if module not in self._shapes:
            remedy = "if it is for this model, merge it, and serve that"
            problem = f"changes {module}, which none of Foveal's layers has as a linear layer here"
            raise refusal(name, f"{problem}; {remedy}")
        if shape != self._shapes[module]:
            problem = f"is for another model: {module} is {shape}, not {self._shapes[module]}"
            raise refusal(name, problem)

    def add(self, number: int, weights: AdapterWeights) -> None:
        """Put an adapter on the device. If this raises, `remove` frees what it has taken."""
        self.num_changes += 1
        for matmul in self._decoder_matmuls:
            matmul.add(number, weights.decoder)
        for matmul in self._tower_matmuls:
            matmul.add(number, weights.towers)
        if weights.decoder:
            self._lora_ranks[number] = max(len(lora_a) for lora_a, _ in weights.decoder.values())

    def remove(self, number: int) -> None:
        """Free an adapter that no sequence has any more."""
        self.num_changes += 1
        self._lora_ranks.pop(number, None)
        for matmul in (*self._decoder_matmuls, *self._tower_matmuls):
            matmul.remove(number)

    def unload(self) -> None:
        """Free all weights, even if something still refers to the store."""
        self._decoder_matmuls = []
        self._tower_matmuls = []
        self._slots = None
        self._step_selection.rows = None
        self._step_selection.slot_masks = {}

    def select_for_towers(self, number: int) -> None:
        """Have the towers use this adapter from now on, or with 0, none."""
        self._tower_selection.whole_batch = number

    def numbers_in(self, row_adapters: NDArray[np.int32]) -> tuple[int, ...]:
        """Return the adapters among a step's rows that change the decoder, in ascending order."""
        numbers = sorted(set(row_adapters.tolist()))
        return tuple(number for number in numbers if number in self._lora_ranks)

    def select_for_step(self, numbers: tuple[int, ...]) -> None:
        """Have the decoder use these adapters from now on, each for its own rows."""
        self.selected = numbers

    def step_inputs(self, row_adapters: Tensor) -> list[Tensor]:
        """Return the tensors that tell the matmuls each row's adapter, if any is selected."""
        if self._slots and self.selected == (SLOTS,):
            return self._slots.make_masks(row_adapters)
        return [row_adapters] if self.selected else []

    def take_step_inputs(self, tensors: list[Tensor]) -> list[Tensor]:
        """Give the matmuls the `step_inputs` that end the list, and return the other tensors."""
        selection = self._step_selection
        selection.rows = None
        selection.slot_masks = {}
        if self._slots and self.selected == (SLOTS,):
            widths = self._slots.mask_widths
            selection.slot_masks = dict(zip(widths, tensors[-len(widths) :], strict=True))
            return tensors[: -len(widths)]
        if self.selected:
            selection.rows = LoraRows(tensors[-1], self.selected)
            return tensors[:-1]
        return tensors

    def allocate_slots(self) -> bool:
        """Allocate the slots for CUDA graphs, and return whether any adapter can need them."""
        lora_ranks = self._lora_ranks.values()
        num_channels = max(_SLOT_CHANNELS, 2 * max(lora_ranks, default=0))
        matmuls = self._decoder_matmuls
        if not self.settings.allow_runtime_lora:
            num_channels = min(num_channels, sum(lora_ranks))
            matmuls = [matmul for matmul in matmuls if matmul.table.weights]
        if not matmuls:
            return False
        num_channels += -num_channels % _CHANNEL_ALIGNMENT
        self._slots = GraphSlots(matmuls, num_channels, self._ops.device)
        return True

    def place_in_slots(self, numbers: tuple[int, ...]) -> bool:
        """Put a step's adapters in the slots, or return False if there are none or too few."""
        if self._slots is None:
            return False
        return self._slots.place({number: self._lora_ranks[number] for number in numbers})
