"""`/v1/embeddings`, with vLLM's `messages` for media."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import pybase64

from engine import Embedding, Engine, InvalidRequestError, RawPrompt
from frontends._openai.completion_writer import encoded
from frontends._openai.fields import Json, PromptFields, read_fields, read_prompts
from frontends._openai.retrieval import Lookup, check_count
from frontends._server.errors import typed
from frontends._server.status import adapter_option, served_name


class _EmbeddingFields(PromptFields, frozen=True, kw_only=True):
    input: str | list[object] | None = None
    messages: list[object] | None = None
    instruction: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # its older name
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Any = None


def read(engine: Engine, body: Json, request_id: str) -> Lookup:
    fields = read_fields(body, _EmbeddingFields)
    head = {"id": f"embd-{request_id}", "object": "list", "created": int(time.time())}
    head["model"] = served_name(engine, fields.model)
    inputs, names = _inputs(fields)
    own = ("instruction", "dimensions", "add_generation_prompt", "continue_final_message")
    options = fields.options() | {name: getattr(fields, name) for name in own}
    options |= adapter_option(engine, fields.model)
    options["chat_template_kwargs"] = fields.chat_template_kwargs
    unit = fields.normalize if fields.use_activation is None else fields.use_activation
    kind = (">" if fields.endianness == "big" else "<") + f"f{int(fields.embed_dtype[-2:]) // 8}"

    def vector(each: Embedding) -> object:
        if fields.encoding_format == "float":
            return encoded(each.vector.tolist())
        return pybase64.b64encode_as_string(each.vector.astype(kind).tobytes())

    def write(results: Sequence[Embedding], usage: Json) -> Json:
        data = [
            {"index": index, "object": "embedding", "embedding": vector(each)}
            for index, each in enumerate(results)
        ]
        return {**head, "data": data, "usage": usage}

    return Lookup(inputs, partial(engine.embed, inputs, normalize=unit, **options), write, names)


def _inputs(fields: _EmbeddingFields) -> tuple[list[Any], dict[str, str]]:
    """The engine's inputs, and what the caller knows them as."""
    if fields.input is None and fields.messages is None:
        message = "give either input or messages; a gateway such as SMG may have dropped messages"
        raise InvalidRequestError(message, "input")
    if fields.input is not None and fields.messages is not None:
        raise InvalidRequestError("give either input or messages", "input")
    param, given = (
        ("messages", fields.messages) if fields.input is None else ("input", fields.input)
    )
    assert given is not None
    inputs: list[Any]
    if fields.input is None:
        several = bool(given) and isinstance(given[0], list)
        inputs = (
            typed(given, list[list[Json]], param) if several else [typed(given, list[Json], param)]
        )
    else:
        prompts = read_prompts(given, param)
        several = not isinstance(given, str) and isinstance(given[0], str | list)
        inputs = [each if isinstance(each, str) else RawPrompt(each) for each in prompts]
    check_count(inputs, param)
    return inputs, {"inputs" if several else "inputs[0]": param}
