"""Reads checkpoints, and builds decoders and towers from them."""
