"""The encoders of pictures and sound."""
