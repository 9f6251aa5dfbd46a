"""Asks a model for a page, in this process or on a server, and parses its reply into blocks."""
