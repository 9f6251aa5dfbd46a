"""The encoders of images and audio."""
