"""Measures and stresses `foveal serve --data-parallel-size 2`."""
