"""This package starts and stops the engine and the protocols."""
