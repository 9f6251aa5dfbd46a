"""Turns a tokenised prompt into the scheduler's sequences. It runs in the text workers."""
