from tests.frontends.workers import media_folder, running, tokenizer  # noqa: F401
