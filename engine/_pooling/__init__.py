"""Reads a prompt's hidden states, for embeddings, scores and prompt logprobs."""
