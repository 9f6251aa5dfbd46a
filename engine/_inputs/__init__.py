"""Turns a request's messages and files into token ids and tiles, mostly in the worker pools.

A request passes through these stages in turn:

1. `request.py` validates its options. `retrieval.py` writes the prompt for `embed` and `rerank`.
2. `prompts.py` renders its text: `chat` reads the messages, and `templating` applies the template.
3. `media` plans and processes each media item.
4. `tokenization.py` puts the items' tokens among those of the text.
5. `sequence` makes the sequences that the scheduler runs.

`length` keeps the prompt within the context throughout. A prompt that a caller has preprocessed
enters through `preprocessed`, in place of stages 2 to 4.
"""
