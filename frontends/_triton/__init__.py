"""Triton's KServe v2 protocol."""

from starlette.routing import Route

ROUTES: tuple[Route, ...] = ()
OPEN_PATHS: tuple[str, ...] = ()
