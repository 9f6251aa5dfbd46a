"""Keeps a prompt within the model's context, by refusing or truncating it."""
