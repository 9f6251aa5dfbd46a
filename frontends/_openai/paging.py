"""Cuts a list into the pages that OpenAI's and Anthropic's clients ask for, on the event loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, TypeVar

import msgspec
from starlette.requests import Request

from engine import InvalidRequestError
from frontends._openai.fields import Json
from frontends._server.errors import NotFoundError

T = TypeVar("T")


class _Query(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    # Anthropic's clients send these two.
    after_id: str | None = None
    before_id: str | None = None


def page_of(
    request: Request, by_id: Mapping[str, T], write: Callable[[T], Json], default_limit: int
) -> Json:
    """Return the page that the request's query chooses. `by_id` starts with the oldest."""
    try:
        query = msgspec.convert(dict(request.query_params), _Query, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the query is wrong: {error}") from None
    ids = list(by_id) if query.order == "asc" else list(by_id)[::-1]
    limit = query.limit or default_limit
    after = query.after or query.after_id
    if after:
        ids = ids[_position(ids, after) + 1 :]
    shown = ids[:limit]
    if query.before_id:
        ids = ids[: _position(ids, query.before_id)]
        shown = ids[-limit:]
    return {
        "object": "list",
        "data": [write(by_id[shown_id]) for shown_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": len(ids) > limit,
    }


def _position(ids: Sequence[str], cursor: str) -> int:
    if cursor not in ids:
        raise NotFoundError(f"the list has no {cursor[:80]!r}", "after")
    return ids.index(cursor)
