"""The real command, with a grammar that makes a random model's replies end."""

import msgspec

from engine import Engine
from frontends.cli import main

PATTERN = "[a-z]{12}"

if __name__ == "__main__":
    stream = Engine.stream
    Engine.stream = lambda engine, chat, params, **options: stream(
        engine, chat, msgspec.structs.replace(params, regex=PATTERN), **options
    )
    main()
