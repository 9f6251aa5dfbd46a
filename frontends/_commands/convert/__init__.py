"""`foveal convert`, which turns documents into Markdown and checks each page against a witness.

A page passes through these parts in order:

- `witness` finds the page's words without the model, in its text layer or by OCR.
- `model` asks the model for the page, and parses the reply into blocks.
- `checks` fills those blocks with the witness's words, and says what remains in doubt.
- `output` writes the blocks as Markdown or JSON.

`pipeline` takes one page through them, and `run` keeps the engine full with the pages of all files.
"""
