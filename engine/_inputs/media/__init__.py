"""Plans each media item from its header: its size, its cost, and how to make its tiles.

Most of it runs in the worker pools. `engine._runtime` does the fetching and runs the plans.
"""
