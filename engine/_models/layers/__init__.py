"""The layers that models are made of. Each loads its own weights, and calls the kernels.

The scheduler thread loads and runs them. With tensor parallelism, so does each other rank.
"""
