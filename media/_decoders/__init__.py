"""Decoders from bytes to images, video frames and audio samples. They run on worker threads."""
