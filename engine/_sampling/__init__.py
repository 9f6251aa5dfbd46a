"""Picks a token from each row of logits. It runs on the scheduler thread."""
