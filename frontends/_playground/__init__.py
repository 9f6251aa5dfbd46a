"""`GET /`: a page on which to try the model."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route


def _read(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _allow(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
# One module, in which each file uses only those before it.
_SCRIPT = "\n".join(
    _read(f"{name}.js") for name in ("dom", "api", "storage", "attachment", "status", "page")
)
_PAGE = _read("page.html").replace("/* page.css */", _STYLE).replace("/* scripts */", _SCRIPT)
# The page holds the API key, so the browser is told to run nothing else and reach nowhere else.
_POLICY = (
    f"default-src 'none'; style-src {_allow(_STYLE)}; script-src {_allow(_SCRIPT)}; "
    "connect-src 'self'; img-src blob: data:; media-src blob:; form-action 'none'; "
    "base-uri 'none'; frame-ancestors 'none'"
)


async def page(request: Request) -> Response:
    settings = request.state.engine.settings
    headers = {
        "content-security-policy": _POLICY,
        # The page asks for these before each upload.
        "x-max-body-bytes": str(settings.max_body_bytes),
        "x-max-media-bytes": str(settings.max_media_bytes),
    }
    return HTMLResponse(_PAGE, headers=headers)


ROUTES = (Route("/", page),)
OPEN_PATHS = ("/",)
