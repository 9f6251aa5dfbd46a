"""Writes errors in Anthropic's shape, on the event loop."""

from types import MappingProxyType

from frontends._openai.fields import Json

_TYPES_BY_STATUS = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        408: "timeout_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
    }
)


def wording(status: int, error: Json) -> Json:
    """Return Anthropic's body for an error, from its status and OpenAI's `error` object."""
    error_type = _TYPES_BY_STATUS.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": error["message"]}}
