"""What `foveal` does: serve, ask and batch."""
