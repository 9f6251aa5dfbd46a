"""Finds the fewest rearrangements with which a template shows a chat. It runs in a text worker.

The search is greedy, as each trial renders the template. It adds rearrangements from the slightest
on until the chat shows, and then drops each one that turns out to be needless.

For example, take a template that drops tool results, and this chat:

    system, system, user, assistant(call), tool

    rearrangements tried                     result
    none                                     drops messages[4]
    join the system messages                 drops messages[4]
    join them, shorten ids                   drops messages[4]
    join them, shorten ids, calls as text    shows all, so adding stops
    join them, calls as text                 shows all, so the ids stay as they are
    calls as text                            shows all, so the system messages stay apart

Only the calls are rewritten. Candidates that would not change this chat, such as moving media, are
never tried. No single rearrangement of the result was found needless, but a smaller set may exist.
"""

from collections.abc import Callable, Iterable

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.content import Chat
from engine._inputs.templating.rearrangements import Rearrangement

_FindFault = Callable[[Chat], str | None]


def fewest_rearrangements(
    candidates: list[Rearrangement], chat: Chat, find_fault: _FindFault
) -> list[Rearrangement]:
    """Return the candidates that the chat needs, in their order.

    `find_fault` says what is wrong with a chat's prompt, or returns None. If no rearranging helps,
    the error gives the fault of the chat as it was sent.
    """
    original_fault = find_fault(chat)
    if original_fault is None:
        return []
    sufficient = _add_until_sufficient(candidates, chat, find_fault)
    if sufficient is None:
        raise InvalidRequestError(original_fault, "messages")

    needed = sufficient
    # The last one is not tried again, as the chat still had a fault just before it was added.
    for rearrangement in reversed(sufficient[:-1]):
        fewer = [other for other in needed if other is not rearrangement]
        if not find_fault(rearrange(chat, fewer)):
            needed = fewer
    return needed


def _add_until_sufficient(
    candidates: list[Rearrangement], chat: Chat, find_fault: _FindFault
) -> list[Rearrangement] | None:
    """Return the candidates that change the chat, up to the one that ends its faults, if any."""
    applied = []
    for rearrangement in candidates:
        rearranged = rearrangement(chat)
        if rearranged == chat:
            continue
        chat = rearranged
        applied.append(rearrangement)
        if not find_fault(chat):
            return applied
    return None


def rearrange(chat: Chat, rearrangements: Iterable[Rearrangement]) -> Chat:
    """Return the chat after each of the rearrangements in turn."""
    for rearrangement in rearrangements:
        chat = rearrangement(chat)
    return chat
