"""Finds a page's words and their positions without the model, for its reply to be checked."""
