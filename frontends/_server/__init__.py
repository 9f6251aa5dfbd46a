"""This package holds what all protocols share: listening, access, bodies, errors and choices."""
