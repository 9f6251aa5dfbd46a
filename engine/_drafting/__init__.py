"""Proposes draft tokens for speculative decoding. It runs on the scheduler thread."""
