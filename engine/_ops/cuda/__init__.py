"""The Triton kernels, and the ops that call them."""
