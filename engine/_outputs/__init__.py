"""Turns a sequence's sampled tokens into its outputs. It runs on the scheduler thread."""
