"""Checkpoints, and the decoders and towers that families build from them."""
