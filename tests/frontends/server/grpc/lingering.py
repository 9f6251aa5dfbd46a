"""The server with faults, which stays up once it is dead, so that there is time to ask it."""

import tests.frontends.faulty  # noqa: F401
from frontends.asgi import create_app

app = create_app(stop=lambda: None)
