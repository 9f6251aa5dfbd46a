"""Puts a chat through the model's template, so that all of it shows. It runs in text workers."""
