"""Serves several replicas of a model on one port, as `--data-parallel-size` asks.

The parent process accepts every connection, stores the uploaded files, and imports no torch. Each
replica is a whole server in a process of its own, which the parent reaches over a Unix socket.
"""
