"""Serves the routes that get and delete a stored response, on the event loop."""

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from engine import InvalidRequestError
from frontends._openai.conversation import response_store, stored_response
from frontends._openai.fields import Json
from frontends._openai.paging import page_of
from frontends._server.errors import json_response
from frontends._storage.responses import Item

_PARAM = "response_id"


async def show_response(request: Request) -> Response:
    """Return the response as it was when it ended."""
    if request.query_params.get("stream", "false") != "false":
        raise InvalidRequestError("a stored response cannot be streamed again", "stream")
    response = stored_response(request.path_params[_PARAM], _PARAM)
    return Response(response.body, media_type="application/json")


async def delete_response(request: Request) -> Response:
    """Remove the response. Its items stay for as long as a later response has them."""
    response_id = request.path_params[_PARAM]
    stored_response(response_id, _PARAM)
    response_store(_PARAM).remove(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def refuse_cancel(request: Request) -> Response:
    """Refuse, as OpenAI does for any response that was not made in the background."""
    raise InvalidRequestError(
        "only a background response can be cancelled, and there are none here; "
        "close the request's connection to cancel it",
        _PARAM,
    )


async def refuse_compaction(request: Request) -> Response:
    """Refuse to compact a conversation, and name what serves that purpose here."""
    raise InvalidRequestError('conversations are not compacted here; use truncation: "auto"')


async def list_input_items(request: Request) -> Response:
    """Return a page of the items that the model saw."""
    response = stored_response(request.path_params[_PARAM], _PARAM)
    page = page_of(request, {item.fields["id"]: item for item in response.inputs}, _listed, 20)
    return await anyio.to_thread.run_sync(json_response, page)


def _listed(item: Item) -> Json:
    """Return the item as a list shows it, in which a message's content is always parts."""
    content = item.fields.get("content")
    if item.fields["type"] != "message" or not isinstance(content, str):
        return item.fields
    part: Json = {"type": "input_text", "text": content}
    if item.fields.get("role") == "assistant":
        part = {"type": "output_text", "text": content, "annotations": []}
    return {"status": "completed", **item.fields, "content": [part]}
