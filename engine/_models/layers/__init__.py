"""What models are made of. Each layer loads its own weights, and calls the kernels."""
