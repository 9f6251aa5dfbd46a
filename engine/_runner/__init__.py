"""Runs steps and towers on a device. The scheduler thread."""
