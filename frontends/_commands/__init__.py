"""Implements the commands of `foveal`: serve, ask, batch, convert and check."""
