"""Tool calls in the form that a model was trained on: a grammar to hold it to, and a parser."""
