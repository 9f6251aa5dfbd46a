"""Runs steps and towers on a GPU, from the scheduler thread or a follower's main thread.

Start with `runner.py`. This code also runs on CPU tensors, which Triton's interpreter needs.
"""
