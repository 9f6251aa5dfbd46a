"""The C kernels for a CPU, their weight layout, and the device that runs them."""
