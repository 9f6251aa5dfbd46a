"""`LLM`, the blocking API for scripts and notebooks. It asks an `Engine` on a thread of its own."""
