"""Serves OpenAI's HTTP API, with vLLM's extensions.

Each route has a module whose `read` translates a request's body for the engine. `READERS` lists the
routes that generate, and `POOLING_READERS` those that embed or rerank. Batch files use both as
well.
"""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from starlette.routing import Route

from frontends._openai import (
    adapters,
    chat,
    completions,
    embeddings,
    encode,
    files,
    rerank,
    responses,
    retrieval,
    stored_responses,
    tokenize,
)
from frontends._openai.endpoint import Endpoint
from frontends._openai.models import list_models, show_model
from frontends._openai.writer import Reader

READERS: Mapping[str, Reader] = MappingProxyType(
    {
        "/v1/chat/completions": chat.read,
        "/v1/completions": completions.read,
        "/v1/responses": responses.read,
    }
)
POOLING_READERS: Mapping[str, retrieval.PoolingReader] = MappingProxyType(
    {
        "/v1/embeddings": embeddings.read,
        "/v1/rerank": rerank.read,
        "/v2/rerank": rerank.read,
        "/rerank": rerank.read,
    }
)
ROUTES = (
    *(Route(path, Endpoint(read), methods=["POST"]) for path, read in READERS.items()),
    *(
        Route(path, partial(retrieval.serve, read), methods=["POST"])
        for path, read in POOLING_READERS.items()
    ),
    Route("/v1/responses/input_tokens", tokenize.count_response_tokens, methods=["POST"]),
    Route("/v1/responses/compact", stored_responses.refuse_compaction, methods=["POST"]),
    Route(
        "/v1/responses/{response_id:path}/cancel", stored_responses.refuse_cancel, methods=["POST"]
    ),
    Route("/v1/responses/{response_id:path}/input_items", stored_responses.list_input_items),
    Route("/v1/responses/{response_id:path}", stored_responses.show_response),
    Route("/v1/responses/{response_id:path}", stored_responses.delete_response, methods=["DELETE"]),
    Route("/v1/files", files.upload_file, methods=["POST"]),
    Route("/v1/files", files.list_files),
    Route("/v1/files/{file_id}", files.show_file),
    Route("/v1/files/{file_id}", files.delete_file, methods=["DELETE"]),
    Route("/v1/files/{file_id}/content", files.download_file),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", show_model),
    Route(adapters.LOAD_PATH, adapters.load_adapter, methods=["POST"]),
    Route(adapters.UNLOAD_PATH, adapters.unload_adapter, methods=["POST"]),
    Route("/tokenize", tokenize.tokenize, methods=["POST"]),
    Route("/detokenize", tokenize.detokenize, methods=["POST"]),
    Route("/tokenizer_info", tokenize.tokenizer_info),
    Route("/v1/media/encode", encode.encode, methods=["POST"]),
)
