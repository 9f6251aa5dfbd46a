"""This package serves OpenEngine's `Inference` and `Control` services, which Dynamo calls."""
