"""The C kernels, and the ops that call them."""
