"""LoRA adapters: their files, their packed weights, and the choice of them for a forward pass."""
