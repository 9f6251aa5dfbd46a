"""Fills the model's blocks with the witness's words. All of it runs in worker threads."""
