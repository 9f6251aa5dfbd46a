"""Keeps what a server stores for its callers: responses in memory, and files on disk."""
