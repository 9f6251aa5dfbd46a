"""Builds a tiny checkpoint of any image-text model type that `transformers` has."""
