"""Writes converted pages as Markdown, JSON, images and a report."""
