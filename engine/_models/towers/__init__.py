"""The towers, which encode images, video frames and audio as embeddings for the decoder.

The scheduler thread runs a tower in slices, between the decoder's steps. `slices.py` says how.
"""
