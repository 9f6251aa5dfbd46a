"""Exports and accepts prompts whose media is tensors already. It runs in the worker pools."""
