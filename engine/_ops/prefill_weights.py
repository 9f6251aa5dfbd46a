"""The hooks through which a device keeps weights in a second form that is faster for many rows."""

from engine._ops.operands import Weight


class PrefillWeights:
    """The weights that towers and long prefills use. By default they are the packed ones.

    Only `Bf16Weights`, for `dtype=bfloat16` on a CPU, makes any others.
    """

    min_prefill_tokens = 0  # A step needs this many prefill tokens to gain from the copies.

    def for_tower(self, weight: Weight) -> Weight:
        """Return the weight to keep in place of a packed one that only a tower's `linear` uses."""
        return weight

    def register(self, weight: Weight) -> None:
        """Note a decoder weight that every token of a prefill passes through."""

    def bytes_needed(self) -> int:
        """Return the memory that `make_copies` would take."""
        return 0

    def make_copies(self) -> None:
        """Copy the registered weights into the form that is faster for many rows."""

    def begin_step(self, num_rows: int, max_prefill_rows: int) -> None:
        """Choose between the packed weights and the copies for the decoder's next pass.

        The pass has `num_rows`. No one sequence has more than `max_prefill_rows` that are not
        output rows.
        """
