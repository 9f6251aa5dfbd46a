"""Compiles structured-output constraints in a pool, and computes their token masks."""
