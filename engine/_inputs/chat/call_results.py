"""Puts tool results in the order of their calls. It runs in a text worker.

Clients send results as they finish, with ids. Most templates show no id, so a model pairs each
result with the call in the same position. For example:

    sent:     assistant(calls a, b, c, d), result c, result a
    ordered:  assistant(calls a, b, c, d), result a, stand-in for b, result c

Call b gets a stand-in, or the model would take the result of c for it. Call d needs none.

An exchange is a run of the assistant's messages, with all that follows it up to the next such run.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator

from engine._inputs.chat.content import (
    Chat,
    Message,
    ToolCall,
    result_heading,
    text_message,
    text_part,
)

_CallPosition = tuple[int, int]  # These are the index of a message, and of the call within it.

_NO_RESULT = "This call has no result."
_MAX_QUOTED_ARGUMENTS_LENGTH = 200


def missing_result(call: ToolCall) -> Message:
    """Return a message that stands in for the result of a call that the client left unanswered."""
    result = text_message("tool", _NO_RESULT)
    if "id" in call:
        result["tool_call_id"] = call["id"]
    return result


def with_results_in_order(chat: Chat) -> Chat:
    """Return the same message objects, with each result directly behind its call's message.

    No result moves past a later turn of the assistant's: one that comes so late is changed, in
    place, into a user's message that names its call. An unanswered call gets a stand-in if a later
    call's result would otherwise take its position.
    """
    ordered = []
    earlier_calls: dict[str, str] = {}  # It maps the id of a call to its description.
    for exchange in _exchanges(chat):
        calls = _calls_by_id(exchange)
        for message in exchange:
            call_id = message.get("tool_call_id", "")
            if message["role"] == "tool" and call_id in earlier_calls and call_id not in calls:
                _turn_into_user_message(message, earlier_calls[call_id])
        ordered += _order_exchange(exchange)
        for call_id, call in calls.items():
            earlier_calls[call_id] = _describe_call(call)
    return ordered


def _exchanges(chat: Chat) -> Iterator[Chat]:
    """Yield the chat's exchanges. The first may have no message of the assistant's."""
    exchange: Chat = []
    for message in chat:
        if message["role"] == "assistant" and exchange and exchange[-1]["role"] != "assistant":
            yield exchange
            exchange = []
        exchange.append(message)
    yield exchange


def _calls_by_id(exchange: Chat) -> dict[str, ToolCall]:
    calls = {}
    for message in exchange:
        for call in message.get("tool_calls", ()):
            if "id" in call:
                calls[call["id"]] = call
    return calls


def _describe_call(call: ToolCall) -> str:
    """Return the name of a call's function, with its arguments if those are short."""
    name: str = call["function"]["name"]
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    if len(arguments) > _MAX_QUOTED_ARGUMENTS_LENGTH:
        return name
    return f"{name} with {arguments}"


def _turn_into_user_message(result: Message, call_description: str) -> None:
    """Change a late result in place, as a template would show it as a later call's."""
    content = [text_part(result_heading(call_description)), *result["content"]]
    result.clear()
    result.update(role="user", content=content)


def _order_exchange(exchange: Chat) -> Chat:
    """Move each result behind its call's message. A result that has no call stays in place."""
    results = _match_results(exchange)
    matched_ids = {id(result) for result in results.values()}
    ordered = []
    for message_index, message in enumerate(exchange):
        if id(message) in matched_ids:
            continue
        ordered.append(message)
        skipped_calls = []
        for call_index, call in enumerate(message.get("tool_calls", ())):
            result = results.get((message_index, call_index))
            if result is None:
                skipped_calls.append(call)
                continue
            ordered += map(missing_result, skipped_calls)
            ordered.append(result)
            skipped_calls = []
    return ordered


def _match_results(exchange: Chat) -> dict[_CallPosition, Message]:
    """Return the result of each call that has one, by the call's position.

    Results are first matched by id, and calls that share an id are answered in turn. The remaining
    calls then take the remaining results in turn, as far as those follow the calls directly.
    """
    call_ids: dict[_CallPosition, str | None] = {}
    unanswered_by_id: defaultdict[str | None, deque[_CallPosition]] = defaultdict(deque)
    for message_index, message in enumerate(exchange):
        if message["role"] != "assistant":
            continue
        for call_index, call in enumerate(message.get("tool_calls", ())):
            position = (message_index, call_index)
            call_ids[position] = call.get("id")
            unanswered_by_id[call.get("id")].append(position)

    results = {}
    unmatched_results = deque[Message]()
    follows_calls = True
    for message in exchange:
        if message["role"] != "tool":
            follows_calls = message["role"] == "assistant"
            continue
        call_id = message.get("tool_call_id")
        if call_id and unanswered_by_id[call_id]:
            position = unanswered_by_id[call_id].popleft()
            results[position] = message
        elif follows_calls:
            unmatched_results.append(message)

    for position, call_id in call_ids.items():
        if position in results or not unmatched_results:
            continue
        # If both have an id, then the ids differ, and the result is not this call's.
        both_have_ids = call_id and unmatched_results[0].get("tool_call_id")
        if not both_have_ids:
            results[position] = unmatched_results.popleft()
    return results
