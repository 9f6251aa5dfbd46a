"""Decides what the device computes next. It runs on the scheduler thread, and imports no torch.

Start at `core.py`. `docs/architecture.md` follows a request through these modules.
"""
