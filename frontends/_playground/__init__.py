"""Serves `GET /`, a page on which to try the model.

The page is assembled once, on import, and its route runs on the event loop.
"""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from frontends._playground import markdown_route


def _read(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _hash_source(text: str) -> str:
    """Return the Content-Security-Policy source that allows exactly this inline script or style."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


_STYLE = _read("page.css")
# The files are joined into one JavaScript module, in which each uses only those before it.
_SCRIPT_FILES = (
    "dom.js",
    "errors.js",
    "api.js",
    "storage.js",
    "attachment.js",
    "status.js",
    "patch.js",
    "markdown.js",
    "scroll.js",
    "clipboard.js",
    "page.js",
)
_SCRIPT = "\n".join(_read(name) for name in _SCRIPT_FILES)
_PAGE = _read("page.html").replace("/* page.css */", _STYLE).replace("/* scripts */", _SCRIPT)
# The page holds the API key, so the browser is told to run nothing else and reach nowhere else.
_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_hash_source(_STYLE)}; script-src {_hash_source(_SCRIPT)}; "
    "connect-src 'self'; img-src blob: data:; media-src blob:; form-action 'none'; "
    "base-uri 'none'; frame-ancestors 'none'"
)


async def page(request: Request) -> Response:
    """Answer with the page, and with the upload limits in its headers."""
    settings = request.state.engine.settings
    headers = {
        "content-security-policy": _CONTENT_SECURITY_POLICY,
        # The page asks for these before each upload.
        "x-max-body-bytes": str(settings.max_body_bytes),
        "x-max-media-bytes": str(settings.max_media_bytes),
    }
    return HTMLResponse(_PAGE, headers=headers)


ROUTES = (Route("/", page), Route(markdown_route.PATH, markdown_route.markdown, methods=["POST"]))
OPEN_PATHS = ("/",)
