"""Reads and checks a caller's messages and their media parts. It runs in the text workers."""
