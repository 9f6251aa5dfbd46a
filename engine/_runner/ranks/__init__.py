"""Tensor parallelism: rank 0 is the scheduler thread, and the others are processes that follow."""
