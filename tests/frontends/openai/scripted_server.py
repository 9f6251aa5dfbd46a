"""Starts the scripted server, with a template and the marks that it writes."""

from contextlib import contextmanager

import transformers

from bench.checkpoints import tiny
from bench.harness.server import foveal
from tests.frontends.openai import scripted
from tests.frontends.peers import Worker


@contextmanager
def scripted_server(folder, template, marks, special):
    """Yield a server that is still starting, whose tokenizer has `marks` as tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.text_model(folder, vocab_size=265))
    tokenizer.add_tokens(marks, special_tokens=special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = {"model": folder, "served_model_name": "tiny"}
    with Worker(foveal(scripted.__name__), settings) as worker:
        worker.tokenizer = tokenizer
        yield worker
