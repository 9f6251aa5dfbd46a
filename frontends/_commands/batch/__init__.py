"""Implements `foveal batch`, which answers a file of OpenAI batch requests without a server."""
