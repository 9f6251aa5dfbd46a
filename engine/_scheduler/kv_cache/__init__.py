"""The bookkeeping of the paged KV cache: one block pool, and a manager for each kind of layer."""
