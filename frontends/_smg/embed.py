"""Serves SMG's `Embed`, on the event loop."""

from contextlib import ExitStack
from typing import Any

import smg_grpc_proto

from engine import Engine, InvalidRequestError, RawPrompt
from frontends._server.grpc.calls import Call
from frontends._server.grpc.messages import bounded_list
from frontends._server.status import model_info

pb: Any = smg_grpc_proto.vllm_engine_pb2


async def embed(engine: Engine, call: Call) -> Any:
    """Return the `EmbedResponse` for the call's one input."""
    max_model_len = model_info(engine).max_model_len

    def read(message: Any) -> tuple[list[int], str]:
        tokenized = message.tokenized
        if not tokenized.input_ids:
            raise InvalidRequestError("is needed, with at least one token", "tokenized")
        token_ids = bounded_list(tokenized.input_ids, "input_ids", max_model_len)
        return token_ids, tokenized.original_text

    with ExitStack() as memory_scope:
        token_ids, text = await call.read_inference(pb.EmbedRequest, read, memory_scope)
        # Only a text gets the checkpoint's own prompt, and so the vector that it gets over HTTP.
        prompt: str | RawPrompt = RawPrompt(token_ids)
        if text and await _is_text_of(engine, text, token_ids):
            prompt = text
        [embedding] = await engine.embed([prompt])
    return pb.EmbedResponse(
        embedding=embedding.vector,
        embedding_dim=len(embedding.vector),
        prompt_tokens=embedding.usage.prompt_tokens,
    )


async def _is_text_of(engine: Engine, text: str, token_ids: list[int]) -> bool:
    """Return whether the ids are the text's. The protocol lets the text be a mere label."""
    tokens = await engine.tokenize(RawPrompt(text))
    return list(tokens.token_ids) == token_ids
