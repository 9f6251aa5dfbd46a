"""The prompts that Qwen's embedding and reranking models were trained on."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import Preprocessed, RawPrompt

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


def to_text_pair(query: object, document: object, instruction: str | None, where: str) -> Named:
    """Return the input of a text reranker that has its own template."""
    pair = TextPair(instruction, _only_text(query, "query"), _only_text(document, where))
    return Named(pair, dict.fromkeys(("messages", "prompt"), where))


def _only_text(given: object, where: str) -> str:
    texts = []
    for piece, place in _pieces(given, where):
        if not isinstance(piece, str):
            raise InvalidRequestError("this model takes only plain text", place)
        texts.append(piece)
    return "".join(texts)


def to_judge(
    query: object, document: object, instruction: str | None, where: str, wording: JudgeWording
) -> Named:
    """The query comes first, so the documents share it in the prefix cache."""
    pieces = [
        (f"<Instruct>: {instruction or wording.instruction}{wording.before_query}", ""),
        *_pieces(query, "query"),
        (wording.before_document, ""),
        *_pieces(document, where),
    ]
    content: list[dict[str, Any]] = []
    names, text = {"messages": where}, ""
    for piece, place in pieces:  # each run of texts as one, or a template may set them apart
        if isinstance(piece, str):
            text += piece
        else:
            content += [*[{"type": "text", "text": text}] * bool(text), piece]
            names[f"messages[1].content[{len(content) - 1}]"], text = place, ""
    content += [{"type": "text", "text": text}] * bool(text)
    chat = [{"role": "system", "content": _JUDGE}, {"role": "user", "content": content}]
    return Named(chat, names)


def media_parts(query: object) -> int:
    """Return how many media parts a query has. They are the first of each prompt of `to_judge`."""
    parts = [piece for piece, _ in _pieces(query, "query") if not isinstance(piece, str)]
    return sum(part.get("type") not in ("text", "refusal") for part in parts)


def _pieces(given: object, where: str) -> list[tuple[str | dict[str, Any], str]]:
    """Each plain text as a string, and each other part as it is; with its place."""
    content = checked(given, str | list[dict[str, Any]], where)
    if isinstance(content, str):
        return [(content, where)]
    if not content:
        raise InvalidRequestError("needs at least one part", where)
    return [(_plain(part), f"{where}[{n}]") for n, part in enumerate(content)]


def _plain(part: dict[str, Any]) -> str | dict[str, Any]:
    text = part.get("text")
    return text if isinstance(text, str) and part == {"type": "text", "text": text} else part
