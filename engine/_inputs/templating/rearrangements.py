"""Ways to put a chat differently, for a template that would drop some of it or raise.

Each keeps all texts and media, and the media in order. None changes the chat that it is given.
`search.py` chooses among them. They run in a text worker.
"""

import json
from collections.abc import Callable, Container, Iterable
from itertools import groupby, takewhile

from engine._inputs.chat.content import (
    REASONING_KEYS,
    Chat,
    Content,
    ContentPart,
    Message,
    ToolCall,
    has_only_text,
    result_heading,
    text_message,
    text_part,
)
from engine._inputs.templating import turn_repairs

Rearrangement = Callable[[Chat], Chat]


def candidate_rearrangements(knows_call_tag: bool, needs_open_turn: bool) -> list[Rearrangement]:
    """Return the rearrangements that may be tried, from the slightest to the most drastic."""
    candidates: list[Rearrangement] = [
        _join_leading_system_messages,
        _give_later_system_messages_to_user,
        turn_repairs.wrap_non_object_arguments,
        turn_repairs.fill_empty_answers,
        turn_repairs.write_stray_results_as_text,
        _move_media_to_user,
        _join_text_parts,
        _add_empty_turn_before_media,
        turn_repairs.add_missing_results,
        turn_repairs.shorten_call_ids,
        _join_assistant_messages,
    ]
    if knows_call_tag:
        candidates.append(turn_repairs.move_last_text_before_calls)
        candidates.append(turn_repairs.move_texts_before_calls)
    candidates.append(turn_repairs.add_answers_before_users)
    if needs_open_turn:
        candidates.append(_end_with_user)
    candidates += [
        _write_calls_as_text,
        _give_system_messages_to_user,
        _join_messages_of_same_role,
        _start_with_user,
        _write_as_transcript,
        _copy_texts_to_content_key,  # This comes last, as the others make new parts.
    ]
    return candidates


def _join_leading_system_messages(chat: Chat) -> Chat:
    leading = _leading_system_messages(chat)
    if not leading:
        return chat
    return [_joined_message(leading), *chat[len(leading) :]]


def _give_later_system_messages_to_user(chat: Chat) -> Chat:
    """Turn each system message that is not at the top into a user's, where it stands.

    Moved to the top, it would lose its moment in the chat, and the cached prefix with it.
    """
    leading = _leading_system_messages(chat)
    return leading + _give_system_messages_to_user(chat[len(leading) :])


def _give_system_messages_to_user(chat: Chat) -> Chat:
    rearranged = []
    for message in chat:
        if message["role"] == "system":
            message = message | {"role": "user"}
        rearranged.append(message)
    return rearranged


def _move_media_to_user(chat: Chat) -> Chat:
    """Move the media of any other role into a user's message that follows it.

    The media of a tool's result follows the whole run of results.
    """
    rearranged: Chat = []
    pending: Chat = []
    previous_role = None
    for message in chat:
        role = message["role"]
        continues_results = role == "tool" and previous_role == "tool"
        if not continues_results:
            rearranged += pending
            pending = []
        previous_role = role
        if role == "user" or has_only_text(message):
            rearranged.append(message)
            continue
        texts = [part for part in message["content"] if part["type"] == "text"]
        media = [part for part in message["content"] if part["type"] != "text"]
        rearranged.append(message | {"content": texts or [text_part("")]})
        pending.append({"role": "user", "content": media})
    return rearranged + pending


def _join_text_parts(chat: Chat) -> Chat:
    return [message | {"content": _with_texts_joined(message["content"])} for message in chat]


def _add_empty_turn_before_media(chat: Chat) -> Chat:
    """Put an empty user's message before a first turn that has media.

    Llama 4 puts the tools in the first user's message, and then takes only text there.
    """
    index = _first_turn_index(chat)
    if index == len(chat) or has_only_text(chat[index]):
        return chat
    return _with_empty_user_message(chat, index)


def _join_assistant_messages(chat: Chat) -> Chat:
    """Join each run of answers, as some clients send a reply's text and calls as two messages."""
    return _join_runs(chat, {"assistant"})


def _end_with_user(chat: Chat) -> Chat:
    """Add an empty user's message, unless the chat ends in a user's or in a result.

    In Mistral's templates, only the end of one of those opens the model's turn.
    """
    if chat[-1]["role"] in ("user", "tool"):
        return chat
    return _with_empty_user_message(chat, len(chat))


def _write_calls_as_text(chat: Chat) -> Chat:
    """Tell each call in a sentence, and turn each result into a user's message.

    The words are plain, as a small model would copy the form of a call into its next answer.
    """
    rearranged = []
    names_by_id: dict[str | None, str] = {}
    for message in chat:
        role = message["role"]
        content = _content_of(message)
        calls = message.get("tool_calls", ())
        if role != "tool" and not calls:
            rearranged.append(message)
            continue
        if role == "tool":
            name = message.get("name") or names_by_id.get(message.get("tool_call_id"), "the call")
            role = "user"
            content = [text_part(result_heading(name)), *content]
        if calls:
            line_break = "" if _is_empty(content) else "\n"
            sentences = "\n".join(_call_as_sentence(call) for call in calls)
            content = [*content, text_part(line_break + sentences)]
        for call in calls:
            if "id" in call:
                names_by_id[call["id"]] = call["function"]["name"]
        rearranged.append({"role": role, "content": _with_texts_joined(content)})
    return rearranged


def _call_as_sentence(call: ToolCall) -> str:
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return f"I called {name} with {arguments}."


def _join_messages_of_same_role(chat: Chat) -> Chat:
    """Join each run of one role. Results stay apart, as each belongs to one call."""
    return _join_runs(chat, {"system", "user", "assistant"})


def _start_with_user(chat: Chat) -> Chat:
    """Add an empty user's message, unless the first turn is a user's already."""
    index = _first_turn_index(chat)
    if index < len(chat) and chat[index]["role"] == "user":
        return chat
    return _with_empty_user_message(chat, index)


def _write_as_transcript(chat: Chat) -> Chat:
    """Put the whole chat into one user's message, in paragraphs such as "Assistant: ..."."""
    if len(chat) == 1:
        return chat
    parts: Content = []
    for message in _write_calls_as_text(chat):
        speaker = message["role"].title()
        parts.append(text_part(f"\n\n{speaker}: "))
        parts += message["content"]
    content = _with_texts_joined(parts)
    content[0] = text_part(content[0]["text"].lstrip())
    return [{"role": "user", "content": content}]


def _copy_texts_to_content_key(chat: Chat) -> Chat:
    """Repeat each part's text under `content`, where Pixtral's first template looks for it."""
    rearranged = []
    for message in chat:
        content = []
        for part in message["content"]:
            if "text" in part:
                part = part | {"content": part["text"]}
            content.append(part)
        rearranged.append(message | {"content": content})
    return rearranged


def _leading_system_messages(chat: Chat) -> Chat:
    return list(takewhile(lambda message: message["role"] == "system", chat))


def _first_turn_index(chat: Chat) -> int:
    """Return the index that follows the system message, if the chat starts with one."""
    return 1 if chat[0]["role"] == "system" else 0


def _with_empty_user_message(chat: Chat, index: int) -> Chat:
    return [*chat[:index], text_message("user", ""), *chat[index:]]


def _content_of(message: Message) -> Content:
    """Return the message's parts, even if an earlier rearrangement has set its text aside."""
    if turn_repairs.TEXT_BEFORE_CALLS in message:
        return [text_part(message[turn_repairs.TEXT_BEFORE_CALLS])]
    content: Content = message["content"]
    return content


def _is_empty(content: Content) -> bool:
    return content == [text_part("")]


def _with_texts_joined(parts: Iterable[ContentPart]) -> Content:
    """Return the parts with each run of texts as one part. No parts become one empty text."""
    content: Content = []
    for part_type, run in groupby(parts, lambda part: part["type"]):
        if part_type == "text":
            content.append(text_part("".join(part["text"] for part in run)))
        else:
            content.extend(run)
    return content or [text_part("")]


def _join_runs(chat: Chat, roles: Container[str]) -> Chat:
    """Join each run of messages that share one of these roles."""
    rearranged: Chat = []
    for role, run in groupby(chat, lambda message: message["role"]):
        if role in roles:
            rearranged.append(_joined_message(list(run)))
        else:
            rearranged.extend(run)
    return rearranged


def _joined_message(messages: Chat) -> Message:
    """Return one message that has the role of the first, and a paragraph for each."""
    if len(messages) == 1:
        return messages[0]
    parts: Content = []
    calls: list[ToolCall] = []
    thoughts = []
    for message in messages:
        content = _content_of(message)
        if not _is_empty(content):
            if parts:
                parts.append(text_part("\n\n"))
            parts += content
        calls += message.get("tool_calls", ())
        if "reasoning" in message:
            thoughts.append(message["reasoning"])

    joined: Message = {"role": messages[0]["role"], "content": _with_texts_joined(parts)}
    if calls:
        joined["tool_calls"] = calls
    if thoughts:
        joined |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    return joined
