"""The kernels in plain torch. They run anywhere, and the faster ones are tested against them."""
