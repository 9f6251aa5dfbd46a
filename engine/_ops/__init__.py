"""The hot operations: a torch reference, and kernels that match it. The scheduler thread."""
