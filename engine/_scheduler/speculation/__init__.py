"""Speculative decoding: chooses a step's draft tokens, verifies them, and runs the MTP head."""
