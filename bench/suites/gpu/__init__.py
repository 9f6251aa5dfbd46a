"""The benchmark that needs a GPU, and its run on a simulated card."""
