"""Implements `foveal convert`, which turns PDFs, TIFFs and images into Markdown."""
