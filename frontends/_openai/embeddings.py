"""Reads a request to `/v1/embeddings`, with vLLM's `messages` for media, and writes its reply.

Both run in a worker thread.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import pybase64

from engine import Embedding, Engine, InvalidRequestError, RawPrompt
from frontends._openai.fields import Json, PromptFields, read_fields, read_prompts
from frontends._openai.retrieval import PoolingJob, check_num_inputs
from frontends._openai.writer import pre_encoded
from frontends._server.errors import typed
from frontends._server.status import adapter_option, served_name
from frontends._storage.file_parts import messages_with_files


class _EmbeddingFields(PromptFields, frozen=True, kw_only=True):
    input: str | list[object] | None = None
    messages: list[object] | None = None
    instruction: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # This is vLLM's older name for `use_activation`.
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Any = None

    def engine_options(self) -> Json:
        """Return the fields that are keyword arguments of `Engine.embed`."""
        return super().engine_options() | {
            "instruction": self.instruction,
            "dimensions": self.dimensions,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": self.chat_template_kwargs,
            "normalize": self.normalize if self.use_activation is None else self.use_activation,
        }


def read(engine: Engine, body: Json, request_id: str) -> PoolingJob:
    """Return the work that a request for embeddings asks for."""
    fields = read_fields(body, _EmbeddingFields)
    header = {
        "id": f"embd-{request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": served_name(engine, fields.model),
    }
    inputs, names = _read_inputs(fields)
    options: Json = fields.engine_options() | adapter_option(engine, fields.model)

    def write(embeddings: Sequence[Embedding], usage: Json) -> Json:
        data = [
            {"index": index, "object": "embedding", "embedding": _write_vector(embedding, fields)}
            for index, embedding in enumerate(embeddings)
        ]
        return {**header, "data": data, "usage": usage}

    run = partial(engine.embed, inputs, **options)
    return PoolingJob(chats=inputs, run=run, write=write, names=names)


def _read_inputs(fields: _EmbeddingFields) -> tuple[list[Any], dict[str, str]]:
    """Return the engine's inputs, and the caller's name for them."""
    if fields.input is not None and fields.messages is not None:
        raise InvalidRequestError("give either input or messages", "input")
    inputs: list[Any]
    if fields.input is not None:
        param = "input"
        prompts = read_prompts(fields.input, param)
        is_batch = isinstance(fields.input, list) and isinstance(fields.input[0], str | list)
        inputs = [prompt if isinstance(prompt, str) else RawPrompt(prompt) for prompt in prompts]
    elif fields.messages is not None:
        param = "messages"
        is_batch = bool(fields.messages) and isinstance(fields.messages[0], list)
        if is_batch:
            chats = enumerate(typed(fields.messages, list[list[Json]], param))
            inputs = [messages_with_files(chat, f"{param}[{index}]") for index, chat in chats]
        else:
            inputs = [messages_with_files(typed(fields.messages, list[Json], param), param)]
    else:
        message = "give either input or messages; a gateway such as SMG may have dropped messages"
        raise InvalidRequestError(message, "input")
    check_num_inputs(inputs, param)
    engine_name = "inputs" if is_batch else "inputs[0]"
    return inputs, {engine_name: param}


def _write_vector(embedding: Embedding, fields: _EmbeddingFields) -> object:
    """Return the vector as a list of floats or as base64, whichever the request asks for."""
    if fields.encoding_format == "float":
        return pre_encoded(embedding.vector.tolist())
    byte_order = ">" if fields.endianness == "big" else "<"
    float_type = "f2" if fields.embed_dtype == "float16" else "f4"
    return pybase64.b64encode_as_string(embedding.vector.astype(byte_order + float_type).tobytes())
