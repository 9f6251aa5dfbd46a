"""Joins a response's input to the stored conversation, and stores the two for the next turn.

The items are gathered wherever the request is read. The rest runs on the event loop.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json, without_keys
from frontends._server.errors import NotFoundError, typed
from frontends._storage.responses import Item, ResponseStore, StoredResponse
from frontends._storage.tenants import current_storage

_DROPPED_PATH = re.compile(r"(?P<item>\w+\[\d+\])(?:\.(?P<field>\w+)\[(?P<part>\d+)\])?")


def stored_response(response_id: str, param: str) -> StoredResponse:
    """Return the caller's response with this id, or raise an error that says why there is none."""
    response = response_store(param).get(response_id)
    if response is None:
        raise _not_found("response", response_id, param)
    return response


def response_store(param: str) -> ResponseStore:
    """Return the caller's store. Outside of a server, raise an error about `param`."""
    storage = current_storage()
    if storage is None:
        raise InvalidRequestError("only a server stores responses; send the whole input", param)
    return storage.responses


def _not_found(kind: str, missing_id: str, param: str) -> NotFoundError:
    return NotFoundError(
        f"there is no {kind} {missing_id[:80]!r}; it may have expired (response_store_seconds), "
        "been evicted (response_store_bytes) or deleted, or never been stored",
        param,
    )


def gather_items(previous_id: str | None, inputs: str | Sequence[Json]) -> dict[str, Item | Json]:
    """Return the conversation by each item's path: the stored items, and then the request's own."""
    items: dict[str, Item | Json] = {}
    if previous_id is not None:
        previous = stored_response(previous_id, "previous_response_id")
        items = {f"history[{index}]": item for index, item in enumerate(previous.items)}
    if isinstance(inputs, str):
        inputs = [{"role": "user", "content": inputs}]
    for index, fields in enumerate(inputs):
        path = f"input[{index}]"
        if not is_reference(fields):
            items[path] = fields
            continue
        item_id = typed(fields.get("id"), str, f"{path}.id")
        item = response_store(path).get_item(item_id)
        if item is None:
            raise _not_found("item", item_id, f"{path}.id")
        items[path] = item
    return items


def is_reference(fields: Json) -> bool:
    """Return whether an item of the input only names a stored one."""
    given = {name for name, value in fields.items() if value is not None}
    return fields.get("type") == "item_reference" or given == {"id"}


def fields_of(item: Item | Json) -> Json:
    """Return an item as a request would send it."""
    return item.fields if isinstance(item, Item) else item


class Recorder:
    """Stores one response: its input once it has started, and its output once it has ended.

    `messages_by_path` has the index of the chat's message that each item went into.
    """

    def __init__(
        self,
        store: ResponseStore,
        request_id: str,
        items: Mapping[str, Item | Json],
        messages_by_path: Mapping[str, int],
    ) -> None:
        # A caller may give several requests one id, even at the same time.
        self.response_id = f"resp_{request_id}_{secrets.token_hex(6)}{store.id_tag}"
        self._store = store
        self._items = _with_distinct_ids(items)
        self._messages_by_path = messages_by_path

    def begin(self, dropped_paths: Sequence[str], stack: AsyncExitStack) -> None:
        """Store what the model sees of the input. Closing `stack` before the end removes it."""
        items = self._without(dropped_paths)
        self._items = {}  # From here on, only the store may keep the media alive.
        self._store.begin(self.response_id, items)
        stack.callback(self._store.abandon, self.response_id)

    def finish(self, response: Json) -> bool:
        """Store the response that has ended, and return whether the store has taken it."""
        outputs = [Item.of(_as_input(item)) for item in response["output"]]
        return self._store.finish(self.response_id, outputs, msgspec.json.encode(response))

    def _without(self, dropped_paths: Iterable[str]) -> list[Item]:
        items = dict(self._items)
        dropped_messages = set()
        # The last part goes first, so that the others keep their indices.
        for path in reversed(list(dropped_paths)):
            match = _DROPPED_PATH.fullmatch(path)
            assert match is not None
            if match["part"] is None:
                dropped_messages.add(self._messages_by_path[match["item"]])
                continue
            fields = items[match["item"]].fields
            parts = list(fields[match["field"]])
            del parts[int(match["part"])]
            items[match["item"]] = Item.of({**fields, match["field"]: parts})

        kept = []
        for path, item in items.items():
            if self._messages_by_path[path] not in dropped_messages:
                kept.append(item)
            elif item.fields.get("tools"):  # Tools that were loaded in a dropped turn stay.
                kept.append(_as_item({"type": "additional_tools", "tools": item.fields["tools"]}))
        return kept


def _with_distinct_ids(items: Mapping[str, Item | Json]) -> dict[str, Item]:
    """Return the items to store. A repeated id is replaced, as a list is paged by its ids."""
    distinct = {}
    seen_ids = set()
    for path, given in items.items():
        item = _as_item(given)
        if item.fields["id"] in seen_ids:
            item = _as_item(without_keys(item.fields, {"id"}))
        seen_ids.add(item.fields["id"])
        distinct[path] = item
    return distinct


def _as_item(item: Item | Json) -> Item:
    if isinstance(item, Item):
        return item
    item_id = item.get("id")
    if not isinstance(item_id, str):
        item_id = f"item_{secrets.token_hex(16)}"
    return Item.of({**item, "type": item.get("type") or "message", "id": item_id})


def _as_input(output: Json) -> Json:
    """Return an output item without its log-probabilities, which are large and no input."""
    if output["type"] != "message":
        return output
    return {**output, "content": [without_keys(part, {"logprobs"}) for part in output["content"]]}
