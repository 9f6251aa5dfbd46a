"""`/rerank`, also under `/v1` and `/v2`, in the shape that vLLM shares with Jina and Cohere."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import msgspec

from engine import Engine, InvalidRequestError, Relevance
from frontends._openai.fields import Json, PromptFields, RequestObject, read_as, read_fields
from frontends._openai.retrieval import Lookup, check_count
from frontends._server.status import adapter_option, served_name

_Content = str | list[Json]

_SMG_MODEL = "unknown"  # On `/v1/rerank`, the gateway puts this name in place of its client's.
_SMG_KEYS = frozenset({"return_documents", "rid", "user"})  # It sends these even if they are null.


class _Item(RequestObject, frozen=True):
    text: str | None = None
    content: _Content | None = None


class _RerankFields(PromptFields, frozen=True, kw_only=True):
    query: str | Json
    documents: str | Json | list[object]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    instruction: str | None = None
    return_documents: bool = True
    use_activation: bool = True
    chat_template_kwargs: Json | None = None


def read(engine: Engine, body: Json, request_id: str) -> Lookup:
    fields = read_fields(body, _RerankFields)
    model = fields.model
    own_names = [*engine.settings.served_model_names, *engine.settings.lora_modules]
    if model == _SMG_MODEL and model not in own_names:
        model = None
    for_gateway = _as_smg_reads_it if body.keys() >= _SMG_KEYS else None
    head = {"id": f"rerank-{request_id}", "model": served_name(engine, model)}
    names = {"query[": "query.content["}
    if isinstance(given := fields.documents, list):
        check_count(given, "documents", least=0)
        documents = [_content(each, f"documents[{n}]") for n, each in enumerate(given)]
        names |= {f"documents[{n}][": f"documents[{n}].content[" for n in range(len(given))}
    else:
        documents = [_content(given, "documents")]
        names |= {"documents[0]": "documents", "documents[0][": "documents.content["}
    query, variables = _content(fields.query, "query"), dict(fields.chat_template_kwargs or {})
    instruction = variables.pop("instruction", None)  # where vLLM's own template reads it
    options = fields.options() | {"instruction": fields.instruction or instruction}
    options |= adapter_option(engine, model)

    def result(each: Relevance) -> Json:
        content, score = documents[each.index], each.score if fields.use_activation else each.logit
        document = {"text" if isinstance(content, str) else "multi_modal": content}
        shown = {"document": document} if fields.return_documents else {}
        return {"index": each.index, **shown, "relevance_score": score}

    def write(results: Sequence[Relevance], usage: Json) -> Json:
        return {
            **head,
            "results": list(map(result, results[: fields.top_n or None])),
            "usage": usage,
        }

    run = partial(engine.rerank, query, documents, chat_template_kwargs=variables, **options)
    chats = [[{"content": query}, {"content": each}] for each in documents]
    return Lookup(chats, run, write, names, for_gateway)


def _as_smg_reads_it(reply: Json) -> list[Json]:
    """Return the bare list that SGLang's server gives, which is the only shape that SMG takes."""
    return [
        {
            "index": result["index"],
            "score": result["relevance_score"],
            "document": result.get("document", {}).get("text"),
        }
        for result in reply["results"]
    ]


def _content(given: Any, where: str) -> _Content:
    item: str | _Item = read_as(given, str | _Item, where)
    if isinstance(item, str):
        return item
    if len(found := [each for each in (item.text, item.content) if each is not None]) != 1:
        raise InvalidRequestError("it needs either text or content", where)
    return found[0]
