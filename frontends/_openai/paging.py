"""Cuts a list into the pages that OpenAI's and Anthropic's clients ask for, on the event loop."""

from bisect import insort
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
    # Anthropic's clients send `page`, and its older ones the other two.
    page: str | None = None
    after_id: str | None = None
    before_id: str | None = None


def page_of(
    request: Request,
    by_id: Mapping[str, T],
    write: Callable[[T], Json],
    default_limit: int,
    *,
    ids_sort_by_age: bool = False,
) -> Json:
    """Return the page that the request's query chooses. `by_id` starts with the oldest.

    With `ids_sort_by_age`, a page may follow an entry that has been deleted since.
    """
    try:
        query = msgspec.convert(dict(request.query_params), _Query, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the query is wrong: {error}") from None
    limit = query.limit or default_limit
    after = query.after or query.page or query.after_id
    ids = list(by_id)
    if ids_sort_by_age:
        ids.sort()
        for cursor in {after, query.before_id}:
            if cursor and cursor not in by_id:
                insort(ids, cursor)  # The page leaves its cursors out again.
    if query.order == "desc":
        ids.reverse()
    if after:
        ids = ids[_position(ids, after) + 1 :]
    shown = ids[:limit]
    if query.before_id:
        ids = ids[: _position(ids, query.before_id)]
        shown = ids[-limit:]
    has_more = len(ids) > limit
    return {
        "object": "list",
        "data": [write(by_id[shown_id]) for shown_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": has_more,
        "next_page": shown[-1] if has_more else None,
    }


def _position(ids: Sequence[str], cursor: str) -> int:
    if cursor not in ids:
        raise NotFoundError(f"the list has no {cursor[:80]!r}", "after")
    return ids.index(cursor)
