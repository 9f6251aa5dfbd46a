"""Runs the scheduler's steps and the media towers on a device. Start with `protocol.py`.

This code runs on the scheduler thread. With tensor parallelism, it also runs on the main thread of
each follower's process, which `ranks/` describes.
"""
