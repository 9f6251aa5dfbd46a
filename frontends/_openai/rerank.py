"""Reads a request to `/rerank`, also under `/v1` and `/v2`, and writes its reply.

The shape is the one that vLLM shares with Jina and Cohere. Both steps run in a worker thread.
"""

from collections.abc import Sequence
from functools import partial
from types import MappingProxyType
from typing import Annotated

import msgspec

from engine import Engine, InvalidRequestError, Relevance
from frontends._openai.fields import Json, PromptFields, read_fields
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.retrieval import PoolingJob, check_num_inputs
from frontends._openai.unsupported import UNSUPPORTED_FIELDS, use_instead
from frontends._server.status import adapter_option, served_name
from frontends._storage.file_parts import parts_with_files

_Content = str | list[Json]

_SMG_MODEL = "unknown"  # On `/v1/rerank`, the gateway puts this name in place of its client's.
_SMG_KEYS = frozenset({"return_documents", "rid", "user"})  # It sends these even if they are null.


class _QueryOrDocument(RequestObject, frozen=True):
    text: str | None = None
    content: _Content | None = None


class _RerankFields(PromptFields, frozen=True, kw_only=True):
    unsupported = MappingProxyType({**UNSUPPORTED_FIELDS, "top_k": use_instead("top_n")})
    query: str | Json
    documents: str | Json | list[object]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # With 0, all the documents are returned.
    instruction: str | None = None
    return_documents: bool = True
    use_activation: bool = True
    chat_template_kwargs: Json | None = None

    def engine_options(self) -> Json:
        """Return the fields that are keyword arguments of `Engine.rerank`."""
        template_kwargs = dict(self.chat_template_kwargs or {})
        # vLLM's own template reads the instruction from here.
        template_instruction = template_kwargs.pop("instruction", None)
        return super().engine_options() | {
            "instruction": self.instruction or template_instruction,
            "chat_template_kwargs": template_kwargs,
        }


def read(engine: Engine, body: Json, request_id: str) -> PoolingJob:
    """Return the work that a request to rerank documents asks for."""
    fields = read_fields(body, _RerankFields)
    model = _requested_model(engine, fields.model)
    header = {"id": f"rerank-{request_id}", "model": served_name(engine, model)}
    documents, document_names = _read_documents(fields.documents)
    query = _read_content(fields.query, "query")
    with_files = [
        parts_with_files(document, f"documents[{index}].content")
        for index, document in enumerate(documents)
    ]
    options: Json = fields.engine_options() | adapter_option(engine, model)

    def write(ranking: Sequence[Relevance], usage: Json) -> Json:
        if fields.top_n:
            ranking = ranking[: fields.top_n]
        results = [_write_result(entry, documents[entry.index], fields) for entry in ranking]
        return {**header, "results": results, "usage": usage}

    is_from_smg = body.keys() >= _SMG_KEYS
    return PoolingJob(
        chats=[[{"content": query}, {"content": document}] for document in documents],
        run=partial(engine.rerank, parts_with_files(query, "query.content"), with_files, **options),
        write=write,
        names={"query[": "query.content[", **document_names},
        reshape_for_gateway=_reshape_for_smg if is_from_smg else None,
    )


def _requested_model(engine: Engine, model: str | None) -> str | None:
    """Return the request's `model`, or None if that is only SMG's placeholder."""
    served_names = [*engine.settings.served_model_names, *engine.adapters]
    if model == _SMG_MODEL and model not in served_names:
        return None
    return model


def _read_documents(value: str | Json | list[object]) -> tuple[list[_Content], dict[str, str]]:
    """Return the content of each document, and the caller's names for their parts."""
    if not isinstance(value, list):
        names = {"documents[0]": "documents", "documents[0][": "documents.content["}
        return [_read_content(value, "documents")], names
    check_num_inputs(value, "documents", minimum=0)
    documents = []
    names = {}
    for index, document in enumerate(value):
        path = f"documents[{index}]"
        documents.append(_read_content(document, path))
        names[f"{path}["] = f"{path}.content["
    return documents, names


def _read_content(value: object, path: str) -> _Content:
    """Return the text or the content parts of the query or of one document."""
    item: str | _QueryOrDocument = read_as(value, str | _QueryOrDocument, path)
    if isinstance(item, str):
        return item
    if item.text is not None and item.content is None:
        return item.text
    if item.content is not None and item.text is None:
        return item.content
    raise InvalidRequestError("it needs either text or content", path)


def _write_result(relevance: Relevance, document: _Content, fields: _RerankFields) -> Json:
    result: Json = {"index": relevance.index}
    if fields.return_documents:
        key = "text" if isinstance(document, str) else "multi_modal"
        result["document"] = {key: document}
    result["relevance_score"] = relevance.score if fields.use_activation else relevance.logit
    return result


def _reshape_for_smg(reply: Json) -> list[Json]:
    """Return the bare list that SGLang's server gives, which is the only shape that SMG takes."""
    return [
        {
            "index": result["index"],
            "score": result["relevance_score"],
            "document": result.get("document", {}).get("text"),
        }
        for result in reply["results"]
    ]
