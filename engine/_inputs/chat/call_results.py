"""Puts the results of calls in the order of those calls.

Clients send results as they finish, with ids. Most templates show no id, so a model pairs each
result with the call in the same position.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

_Message = dict[str, Any]

_NO_RESULT = "This call has no result."
_MAX_QUOTED_ARGUMENTS = 200  # characters


def missing_result(call: dict[str, Any]) -> _Message:
    """Return a message that stands in for the result of a call that the client left unanswered."""
    result: _Message = {"role": "tool", "content": [{"type": "text", "text": _NO_RESULT}]}
    if "id" in call:
        result["tool_call_id"] = call["id"]
    return result


def with_results_in_order(chat: list[_Message]) -> list[_Message]:
    """Return the same message objects, with each result directly behind its call's message.

    No result moves past a later turn of the assistant's: one that comes so late is changed, in
    place, into a user's message that names its call. An unanswered call gets a stand-in if a later
    call's result would otherwise take its position.
    """
    ordered = []
    earlier_calls: dict[str, str] = {}  # in words, by their ids
    for exchange in _exchanges(chat):
        calls = {
            call["id"]: call
            for message in exchange
            for call in message.get("tool_calls", ())
            if "id" in call
        }
        for message in exchange:
            call_id = message.get("tool_call_id", "")
            if message["role"] == "tool" and call_id in earlier_calls and call_id not in calls:
                _tell_late_result(message, earlier_calls[call_id])
        ordered += _in_order(exchange)
        earlier_calls |= {call_id: _in_words(call) for call_id, call in calls.items()}
    return ordered


def _in_words(call: dict[str, Any]) -> str:
    """Return the name of a call's function, with its arguments if those are short."""
    name: str = call["function"]["name"]
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    if len(arguments) > _MAX_QUOTED_ARGUMENTS:
        return name
    return f"{name} with {arguments}"


def _tell_late_result(result: _Message, call: str) -> None:
    """Turn a result into a user's message, or a template would show it as a later call's."""
    heading = {"type": "text", "text": f"The result of {call}:\n"}
    content = [heading, *result["content"]]
    result.clear()
    result.update(role="user", content=content)


def _exchanges(chat: list[_Message]) -> Iterator[list[_Message]]:
    """Yield each run of the assistant's messages, together with all up to the next such run."""
    exchange: list[_Message] = []
    for message in chat:
        if message["role"] == "assistant" and exchange and exchange[-1]["role"] != "assistant":
            yield exchange
            exchange = []
        exchange.append(message)
    yield exchange


def _in_order(exchange: list[_Message]) -> list[_Message]:
    results = _pair(exchange)
    paired = {id(result) for result in results.values()}
    ordered = []
    for index, message in enumerate(exchange):
        if id(message) in paired:
            continue
        ordered.append(message)
        unanswered = []
        for number, call in enumerate(message.get("tool_calls", ())):
            if (index, number) not in results:
                unanswered.append(call)
                continue
            ordered += map(missing_result, unanswered)
            ordered.append(results[index, number])
            unanswered = []
    return ordered


def _pair(exchange: list[_Message]) -> dict[tuple[int, int], _Message]:
    """Return the results by their calls, each as its message's index and its number in that.

    Calls that share an id are answered in turn. So are the calls that no result names, by the
    other results that directly follow, unless both have an id.
    """
    calls = {
        (index, number): call.get("id")
        for index, message in enumerate(exchange)
        if message["role"] == "assistant"
        for number, call in enumerate(message.get("tool_calls", ()))
    }
    waiting: defaultdict[str | None, deque[tuple[int, int]]] = defaultdict(deque)
    for place, call_id in calls.items():
        waiting[call_id].append(place)

    results = {}
    others = deque[_Message]()
    interrupted = False
    for message in exchange:
        if message["role"] != "tool":
            interrupted = message["role"] != "assistant"
            continue
        call_id = message.get("tool_call_id")
        if call_id and waiting[call_id]:
            results[waiting[call_id].popleft()] = message
        elif not interrupted:
            others.append(message)
    for place, call_id in calls.items():
        if others and place not in results and not (call_id and others[0].get("tool_call_id")):
            results[place] = others.popleft()
    return results
