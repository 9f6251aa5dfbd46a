"""Constrains and parses tool calls in the format that a model was trained on.

A protocol calls `offer.make_offer` when it reads a request, which writes the grammar that the
engine enforces (`grammar`). It then feeds the reply to a `parser.CallParser`, which separates the
calls from the text. Both follow from one `format.CallFormat`, and `formats` has one for each model.
"""
