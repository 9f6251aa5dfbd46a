"""Starts and stops the engine and the protocols."""
