"""Reads command lines, as Foveal's users and vLLM's write them."""
