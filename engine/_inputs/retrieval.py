"""Writes the prompts that Qwen's embedding and reranking models were trained on.

It runs on the event loop. Each prompt is then rendered like any other.
"""

import unicodedata
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import Preprocessed, RawPrompt
from engine._inputs.chat.content import Content, text_part

# A piece is a plain text or any other content part, with its path in the caller's input.
Piece = tuple[str | dict[str, Any], str]

_MAX_QUERY_PIECES = 1024  # Each is copied into every document's prompt.
_RERANKER_SYSTEM_PROMPT = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


class RerankerWording(msgspec.Struct, frozen=True):
    """The words of a reranker's prompt: its default instruction, and the label of each text."""

    instruction: str
    before_query: str
    before_document: str


# Qwen3-VL-Reranker was trained on these words.
VISION_WORDING = RerankerWording(
    instruction="Given a search query, retrieve relevant candidates that answer the query.",
    before_query="<Query>:",
    before_document="\n<Document>:",
)
# Qwen3-Reranker was trained on these.
TEXT_WORDING = RerankerWording(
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


class RetrievalPrompt(msgspec.Struct, frozen=True):
    """A prompt that was written from a caller's input, with the caller's names for its paths.

    An error in `messages[1].content[2]` of the prompt may be one in `documents[5][0]` to a caller.
    """

    prompt: object
    callers_paths: Mapping[str, str]  # The keys are paths in the prompt.
    opens_turn: bool = True  # Unless the caller says otherwise, it ends in the assistant's turn.

    def name(self, path: str) -> str:
        """Return the caller's name for a path in the prompt, by its longest known prefix."""
        prefixes = [prefix for prefix in self.callers_paths if path.startswith(prefix)]
        if not prefixes:
            return path
        longest = max(prefixes, key=len)
        return self.callers_paths[longest] + path.removeprefix(longest)


def embedding_prompt(value: object, instruction: str | None, where: str) -> RetrievalPrompt:
    """Return the prompt that embeds one input, with any instruction as its system message.

    Without an instruction, a string is taken as it is, and gets no chat template.
    """
    callers_paths = _whole_prompt_paths(where)
    instruction = (instruction or "").strip()
    if not instruction:
        prompt = RawPrompt(value) if isinstance(value, str) else value
        return RetrievalPrompt(prompt, callers_paths, opens_turn=False)
    if isinstance(value, RawPrompt | Preprocessed):
        raise InvalidRequestError("needs inputs that are strings or chats", "instruction")

    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    chat = checked(value, list[Any], where)
    ends_in_punctuation = unicodedata.category(instruction[-1]).startswith("P")
    if not ends_in_punctuation:
        instruction += "."
    for index in range(len(chat)):
        callers_paths[f"messages[{index + 1}]"] = f"{where}[{index}]"
    return RetrievalPrompt([{"role": "system", "content": instruction}, *chat], callers_paths)


def with_default_prompt(
    value: object, prompt: str, as_message: bool, where: str
) -> RetrievalPrompt:
    """Put the checkpoint's own prompt before an input, as sentence-transformers does.

    Token ids, and a chat that has a system message, are taken to be complete.
    """
    if isinstance(value, str) and not as_message:
        return embedding_prompt(prompt + value, instruction=None, where=where)
    if as_message and (isinstance(value, str) or _is_chat_without_system_message(value)):
        return embedding_prompt(value, instruction=prompt, where=where)
    return embedding_prompt(value, instruction=None, where=where)


def _is_chat_without_system_message(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    return isinstance(first, Mapping) and first.get("role") not in ("system", "developer")


def read_query(query: object) -> list[Piece]:
    """Return a query's pieces, once for all of its documents."""
    pieces = _join_texts(_read_pieces(query, "query"))
    if len(pieces) > _MAX_QUERY_PIECES:
        message = f"it may have {_MAX_QUERY_PIECES} parts that are not plain text"
        raise InvalidRequestError(message, "query")
    return pieces


def count_media_parts(query: list[Piece]) -> int:
    """Return how many media parts a query has. They come first in each `reranker_prompt`."""
    parts = [piece for piece, _ in query if not isinstance(piece, str)]
    return len([part for part in parts if part.get("type") not in ("text", "refusal")])


def text_pair_prompt(
    query: list[Piece], document: object, instruction: str | None, where: str
) -> RetrievalPrompt:
    """Return the input of a text reranker that has its own template."""
    query_text = _require_plain_text(query)
    document_text = _require_plain_text(_read_pieces(document, where))
    pair = TextPair(instruction=instruction, query=query_text, document=document_text)
    return RetrievalPrompt(pair, _whole_prompt_paths(where))


def reranker_prompt(
    query: list[Piece],
    document: object,
    instruction: str | None,
    where: str,
    wording: RerankerWording,
) -> RetrievalPrompt:
    """Return the chat that asks a reranker whether a document meets a query.

    The query comes first, so the documents share it in the prefix cache.
    """
    instruction = instruction or wording.instruction
    pieces = [
        (f"<Instruct>: {instruction}{wording.before_query}", ""),
        *query,
        (wording.before_document, ""),
        *_read_pieces(document, where),
    ]
    content: Content = []
    callers_paths = {"messages": where}
    for piece, path in _join_texts(pieces):
        if isinstance(piece, str):
            content.append(text_part(piece))
        else:
            callers_paths[f"messages[1].content[{len(content)}]"] = path
            content.append(piece)
    chat = [
        {"role": "system", "content": _RERANKER_SYSTEM_PROMPT},
        {"role": "user", "content": content},
    ]
    return RetrievalPrompt(chat, callers_paths)


def _whole_prompt_paths(where: str) -> dict[str, str]:
    """Return the paths that give the prompt as a whole the name of the caller's input."""
    return {"messages": where, "prompt": where}


def _read_pieces(value: object, where: str) -> list[Piece]:
    """Return each plain text of a query or a document as a string, and any other part as it is."""
    content = checked(value, str | list[dict[str, Any]], where)
    if isinstance(content, str):
        return [(content, where)]
    if not content:
        raise InvalidRequestError("needs at least one part", where)
    pieces: list[Piece] = []
    for index, part in enumerate(content):
        text = part.get("text")
        is_plain_text = isinstance(text, str) and part == text_part(text)
        piece = text if is_plain_text else part
        pieces.append((piece, f"{where}[{index}]"))
    return pieces


def _join_texts(pieces: list[Piece]) -> list[Piece]:
    """Join each run of texts, as a template may otherwise set them apart. Drop the empty ones."""
    joined: list[Piece] = []
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece[0], str)):
        if not is_text:
            joined.extend(run)
            continue
        text = "".join(str(piece) for piece, _ in run)
        if text:
            joined.append((text, ""))
    return joined


def _require_plain_text(pieces: list[Piece]) -> str:
    """Return the pieces as one string, or raise for the first that is no plain text."""
    texts = []
    for piece, path in pieces:
        if not isinstance(piece, str):
            raise InvalidRequestError("this model takes only plain text", path)
        texts.append(piece)
    return "".join(texts)
