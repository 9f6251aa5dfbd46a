"""Ways to put a chat differently, for a template that would drop some of it or raise.

Each keeps all texts and media, and their media in order. None changes the chat that it is given.
"""

import json
from collections.abc import Callable, Container, Iterable
from itertools import chain, groupby, takewhile
from typing import Any

from engine._inputs.chat.parts import Chat
from engine._inputs.templating import turn_repairs

Rearrangement = Callable[[Chat], Chat]
_Parts = list[dict[str, Any]]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _content(message: dict[str, Any]) -> _Parts:
    """Return the message's parts, even if an earlier step has set its text aside."""
    if turn_repairs.TEXT_BEFORE_CALLS in message:
        return [_text(message[turn_repairs.TEXT_BEFORE_CALLS])]
    parts: _Parts = message["content"]
    return parts


def _glued(parts: Iterable[dict[str, Any]]) -> _Parts:
    """With each run of texts as one part."""
    glued: _Parts = []
    for kind, group in groupby(parts, lambda part: part["type"]):
        run = list(group)
        glued += [_text("".join(part["text"] for part in run))] if kind == "text" else run
    return glued or [_text("")]


def _joined(messages: Chat) -> dict[str, Any]:
    """One message, with the role of the first and a paragraph for each."""
    if len(messages) == 1:
        return messages[0]
    contents = [_content(m) for m in messages if _content(m) != [_text("")]]
    parts = [part for content in contents for part in (_text("\n\n"), *content)]
    joined: dict[str, Any] = {"role": messages[0]["role"], "content": _glued(parts[1:])}
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        joined["tool_calls"] = calls
    thoughts = [m["reasoning"] for m in messages if "reasoning" in m]
    if thoughts:
        joined |= dict.fromkeys(("reasoning", "reasoning_content"), "\n\n".join(thoughts))
    return joined


def _opening_systems(chat: Chat) -> Chat:
    return list(takewhile(lambda message: message["role"] == "system", chat))


def _opening_systems_joined(chat: Chat) -> Chat:
    opening = _opening_systems(chat)
    return [_joined(opening), *chat[len(opening) :]] if opening else chat


def _systems_as_user(chat: Chat) -> Chat:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in chat]


def _later_systems_as_user(chat: Chat) -> Chat:
    """In place: at the top, one would lose its moment, and the cached prefix with it."""
    opening = _opening_systems(chat)
    return opening + _systems_as_user(chat[len(opening) :])


def _media_to_user(chat: Chat) -> Chat:
    """The media of another role follows its message. That of a result follows all the results."""
    moved: Chat = []
    waiting: Chat = []
    for message in chat:
        if message["role"] != "tool" or (moved and moved[-1]["role"] != "tool"):
            moved += waiting
            waiting = []
        media = [part for part in message["content"] if part["type"] != "text"]
        if message["role"] == "user" or not media:
            moved.append(message)
        else:
            texts = [part for part in message["content"] if part["type"] == "text"] or [_text("")]
            moved.append(message | {"content": texts})
            waiting.append({"role": "user", "content": media})
    return moved + waiting


def _texts_joined(chat: Chat) -> Chat:
    return [message | {"content": _glued(message["content"])} for message in chat]


def _calls_as_text(chat: Chat) -> Chat:
    """In plain words: a small model would copy the form of a call into its next answer."""
    written, names = [], dict[object, str]()
    for message in chat:
        role, content = message["role"], _content(message)
        if role == "tool":
            name = message.get("name") or names.get(message.get("tool_call_id"), "the call")
            role, content = "user", [_text(f"The result of {name}:\n"), *content]
        lines = []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if "id" in call:
                names[call["id"]] = name
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, default=str)
            lines.append(f"I called {name} with {arguments}.")
        if lines:
            content = [*content, _text("\n" * (content != [_text("")]) + "\n".join(lines))]
        same = content is message["content"]
        written.append(message if same else {"role": role, "content": _glued(content)})
    return written


def _runs_joined(chat: Chat, roles: Container[str]) -> Chat:
    joined: Chat = []
    for role, group in groupby(chat, lambda message: message["role"]):
        run = list(group)
        joined += [_joined(run)] if role in roles else run
    return joined


def _answers_joined(chat: Chat) -> Chat:
    """Some clients send a reply's text and its calls as two messages."""
    return _runs_joined(chat, {"assistant"})


def _turns_joined(chat: Chat) -> Chat:
    """Results stay apart, as each belongs to one call."""
    return _runs_joined(chat, {"system", "user", "assistant"})


def _user_last(chat: Chat) -> Chat:
    """In Mistral's templates, only the end of a user's turn or of a result opens the model's."""
    if chat[-1]["role"] in ("user", "tool"):
        return chat
    return [*chat, {"role": "user", "content": [_text("")]}]


def _user_first(chat: Chat) -> Chat:
    at = int(chat[0]["role"] == "system")
    if chat[at:] and chat[at]["role"] == "user":
        return chat
    return [*chat[:at], {"role": "user", "content": [_text("")]}, *chat[at:]]


def _spare_turn_first(chat: Chat) -> Chat:
    """Llama 4 puts the tools in the first user's message, and then takes only text there."""
    at = int(chat[0]["role"] == "system")
    if all(part["type"] == "text" for message in chat[at : at + 1] for part in message["content"]):
        return chat
    return [*chat[:at], {"role": "user", "content": [_text("")]}, *chat[at:]]


def _transcript(chat: Chat) -> Chat:
    if len(chat) == 1:
        return chat
    turns = ([_text(f"\n\n{m['role'].title()}: "), *m["content"]] for m in _calls_as_text(chat))
    first, *rest = _glued(chain.from_iterable(turns))
    return [{"role": "user", "content": [_text(first["text"].lstrip()), *rest]}]


def _texts_as_content(chat: Chat) -> Chat:
    """Where Pixtral's first template looks for them."""
    return [
        m | {"content": [p | {"content": p["text"]} if "text" in p else p for p in m["content"]]}
        for m in chat
    ]


# These need to know the tag that opens a call.
AROUND_TAGS: tuple[Rearrangement, ...] = (
    turn_repairs.last_text_before_calls,
    turn_repairs.texts_before_calls,
)
# These are only for a prompt that must end in an open turn.
AT_END: tuple[Rearrangement, ...] = (_user_last,)
# From the slightest to the most drastic.
REARRANGEMENTS: tuple[Rearrangement, ...] = (
    _opening_systems_joined,
    _later_systems_as_user,
    turn_repairs.arguments_as_objects,
    turn_repairs.empty_answers_as_spaces,
    turn_repairs.stray_results_as_text,
    _media_to_user,
    _texts_joined,
    _spare_turn_first,
    turn_repairs.all_calls_answered,
    turn_repairs.short_ids,
    _answers_joined,
    *AROUND_TAGS,
    turn_repairs.answers_before_users,
    _user_last,
    _calls_as_text,
    _systems_as_user,
    _turns_joined,
    _user_first,
    _transcript,
    _texts_as_content,  # last, as the others make new parts
)
