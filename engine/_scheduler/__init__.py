"""Decides what is computed next, without torch. The scheduler thread."""
