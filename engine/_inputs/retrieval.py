"""The prompts that Qwen's embedding and reranking models were trained on."""

import unicodedata
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import Preprocessed, RawPrompt

Piece = tuple[str | dict[str, Any], str]  # a plain text or any other part, with its place

_MOST_QUERY_PIECES = 1024  # Each is copied into every document's prompt.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


class JudgeWording(msgspec.Struct, frozen=True):
    """The words of a reranker's prompt: its default instruction, and the label of each text."""

    instruction: str
    before_query: str
    before_document: str


VISION_WORDING = JudgeWording(  # Qwen3-VL-Reranker's
    instruction="Given a search query, retrieve relevant candidates that answer the query.",
    before_query="<Query>:",
    before_document="\n<Document>:",
)
TEXT_WORDING = JudgeWording(  # Qwen3-Reranker's
    instruction="Given a web search query, retrieve relevant passages that answer the query",
    before_query="\n<Query>: ",
    before_document="\n<Document>: ",
)


class TextPair(msgspec.Struct, frozen=True):
    """A query and a document, for a reranker whose template has a role for each."""

    instruction: str | None
    query: str
    document: str

    def messages(self) -> list[dict[str, str]]:
        """Return the chat that sentence-transformers gives such a template."""
        chat = []
        if self.instruction:
            chat.append({"role": "system", "content": self.instruction})
        chat.append({"role": "query", "content": self.query})
        chat.append({"role": "document", "content": self.document})
        return chat


class Named(msgspec.Struct, frozen=True):
    """A prompt that was made from a caller's input, and what the caller knows its places as."""

    prompt: object
    names: Mapping[str, str]
    opens_turn: bool = True  # unless the caller says otherwise, it ends in the assistant's turn

    def name(self, place: str) -> str:
        """The longest start that fits wins."""
        known = max(filter(place.startswith, self.names), key=len, default="")
        return self.names.get(known, "") + place.removeprefix(known)


def to_embed(given: object, instruction: str | None, where: str) -> Named:
    """Without an instruction, a string is taken as it is."""
    names = dict.fromkeys(("messages", "prompt"), where)
    if not (instruction := (instruction or "").strip()):
        return Named(RawPrompt(given) if isinstance(given, str) else given, names, False)
    if isinstance(given, RawPrompt | Preprocessed):
        raise InvalidRequestError("needs inputs that are strings or chats", "instruction")
    chat = [{"role": "user", "content": given}] if isinstance(given, str) else given
    chat = checked(chat, list[Any], where)
    ended = unicodedata.category(instruction[-1]).startswith("P")
    system = {"role": "system", "content": instruction if ended else f"{instruction}."}
    names |= {f"messages[{n + 1}]": f"{where}[{n}]" for n in range(len(chat))}
    return Named([system, *chat], names)


def with_default_prompt(given: object, prompt: str, as_message: bool, where: str) -> Named:
    """Put the checkpoint's own prompt before an input, as sentence-transformers does.

    Token ids, and a chat that has a system message, are taken to be complete.
    """
    if isinstance(given, str) and not as_message:
        return to_embed(prompt + given, None, where)
    first = given[0] if isinstance(given, list | tuple) and given else None
    lacks_one = isinstance(first, Mapping) and first.get("role") not in ("system", "developer")
    if as_message and (isinstance(given, str) or lacks_one):
        return to_embed(given, prompt, where)
    return to_embed(given, None, where)


def read_query(query: object) -> list[Piece]:
    """Return a query's pieces, once for all of its documents."""
    pieces = _joined(_pieces(query, "query"))
    if len(pieces) > _MOST_QUERY_PIECES:
        message = f"it may have {_MOST_QUERY_PIECES} parts that are not plain text"
        raise InvalidRequestError(message, "query")
    return pieces


def to_text_pair(
    query: list[Piece], document: object, instruction: str | None, where: str
) -> Named:
    """Return the input of a text reranker that has its own template."""
    pair = TextPair(instruction, _only_text(query), _only_text(_pieces(document, where)))
    return Named(pair, dict.fromkeys(("messages", "prompt"), where))


def _only_text(pieces: list[Piece]) -> str:
    texts = []
    for piece, place in pieces:
        if not isinstance(piece, str):
            raise InvalidRequestError("this model takes only plain text", place)
        texts.append(piece)
    return "".join(texts)


def to_judge(
    query: list[Piece], document: object, instruction: str | None, where: str, wording: JudgeWording
) -> Named:
    """The query comes first, so the documents share it in the prefix cache."""
    pieces = [
        (f"<Instruct>: {instruction or wording.instruction}{wording.before_query}", ""),
        *query,
        (wording.before_document, ""),
        *_pieces(document, where),
    ]
    content: list[dict[str, Any]] = []
    names = {"messages": where}
    for piece, place in _joined(pieces):
        if isinstance(piece, str):
            content.append({"type": "text", "text": piece})
        else:
            names[f"messages[1].content[{len(content)}]"] = place
            content.append(piece)
    chat = [{"role": "system", "content": _JUDGE}, {"role": "user", "content": content}]
    return Named(chat, names)


def media_parts(query: list[Piece]) -> int:
    """Return how many media parts a query has. They are the first of each prompt of `to_judge`."""
    parts = [piece for piece, _ in query if not isinstance(piece, str)]
    return sum(part.get("type") not in ("text", "refusal") for part in parts)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Join each run of texts, as a template may otherwise set them apart. Empty ones go."""
    joined: list[Piece] = []
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece[0], str)):
        if not is_text:
            joined.extend(run)
            continue
        text = "".join(str(piece) for piece, _ in run)
        if text:
            joined.append((text, ""))
    return joined


def _pieces(given: object, where: str) -> list[Piece]:
    """Return each plain text as a string, and each other part as it is."""
    content = checked(given, str | list[dict[str, Any]], where)
    if isinstance(content, str):
        return [(content, where)]
    if not content:
        raise InvalidRequestError("needs at least one part", where)
    return [(_plain(part), f"{where}[{n}]") for n, part in enumerate(content)]


def _plain(part: dict[str, Any]) -> str | dict[str, Any]:
    text = part.get("text")
    return text if isinstance(text, str) and part == {"type": "text", "text": text} else part
