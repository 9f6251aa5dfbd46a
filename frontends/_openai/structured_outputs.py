"""Reads the fields that constrain a reply: OpenAI's `response_format`, and vLLM's own.

This runs wherever the request is read: on the event loop for a small body, and else in a worker
thread.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, Literal

from engine import InvalidRequestError, Unsupported
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.constraints import constraint
from frontends._server.tool_calls.format import Function

# A request may also give these fields of `SamplingParams` directly.
_SAMPLING_CONSTRAINTS = ("json_schema", "regex", "grammar")
_VLLM_KINDS = ("json", "regex", "choice", "grammar", "json_object")


class _JsonSchema(RequestObject, frozen=True):
    name: str | None = None
    schema: Json | None = None
    strict: bool = False


class _ResponseFormat(RequestObject, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None
    schema: Json | None = None  # llama.cpp takes this beside the type `json_object`.

    def read_schema(self) -> tuple[Json | None, bool, str]:
        """Return the reply's schema if it has one, whether that is strict, and its path."""
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidRequestError("this field is required", "response_format.json_schema")
        if self.json_schema is not None and self.type != "json_schema":
            raise InvalidRequestError("needs the type json_schema", "response_format.json_schema")
        if self.schema is not None and self.type != "json_object":
            raise InvalidRequestError("needs the type json_object", "response_format.schema")

        if self.json_schema is not None:
            schema = self.json_schema.schema
            strict = self.json_schema.strict
            path = "response_format.json_schema.schema"
        else:
            schema = self.schema
            strict = False
            path = "response_format.schema"
        if schema is None and self.type != "text":
            schema = {"type": "object"}
        return schema, strict, path


class _StructuredOutputs(RequestObject, frozen=True):
    unsupported = MappingProxyType(
        {"structural_tag": Unsupported(), "disable_additional_properties": Unsupported((False,))}
    )
    json: str | Json | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None


class _ConstraintFields(RequestObject, frozen=True, kw_only=True):
    """The fields that constrain a reply. Each `guided_x` is vLLM's older `structured_outputs.x`."""

    response_format: _ResponseFormat = _ResponseFormat()
    structured_outputs: _StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


CONSTRAINT_FIELDS = _ConstraintFields.__struct_fields__


class OutputConstraint:
    """The constraint that a request puts on its reply, of which it may have one at most.

    It is either a schema from the fields above, which can stand beside tools, or keyword arguments
    of `SamplingParams` such as `regex`, which cannot.
    """

    def __init__(self, body: Json, sampling: Json) -> None:
        values = {name: body.get(name) for name in CONSTRAINT_FIELDS}
        fields: _ConstraintFields = read_as(values, _ConstraintFields)
        self._schema, self._strict, self._schema_path = fields.response_format.read_schema()
        self._kwargs = {name: sampling[name] for name in _SAMPLING_CONSTRAINTS if name in sampling}

        params = []  # These are the fields that ask for a constraint.
        if self._schema is not None:
            params.append("response_format")
        params.extend(self._kwargs)
        for kind, param, value in _vllm_fields(fields, _VLLM_KINDS):
            self._add_vllm_constraint(kind, param, value)
            params.append(param)
        if len(params) > 1:
            raise InvalidRequestError(f"cannot be combined with {params[0]}", params[1])
        self._param = params[0] if params else ""

        for _, param, pattern in _vllm_fields(fields, ["whitespace_pattern"]):
            if self._schema is None:
                raise InvalidRequestError("needs a JSON schema beside it", param)
            self._schema = _with_llguidance_options(
                self._schema, whitespace_pattern=pattern, item_separator=",", key_separator=":"
            )

    def as_answer(self) -> Function | None:
        """Return the schema for `Offer.answer`, or refuse what cannot stand beside tools."""
        if self._kwargs:
            raise InvalidRequestError("cannot be combined with tools", self._param)
        if self._schema is None:
            return None
        return Function(name="", schema=self._schema, strict=self._strict, path=self._schema_path)

    def sampling_kwargs(self) -> tuple[Json, dict[str, str]]:
        """Return the arguments of `SamplingParams` if there are no tools, with their names."""
        if self._schema is None:
            return self._kwargs, dict.fromkeys(self._kwargs, self._param)
        schema = self._schema
        if not self._strict:
            # llguidance then ignores the keywords that it cannot enforce.
            schema = _with_llguidance_options(schema, lenient=True)
        names = {"json_schema": self._param, "json_schema.": f"{self._schema_path}."}
        return {"json_schema": schema}, names

    def _add_vllm_constraint(self, kind: str, param: str, value: Any) -> None:
        kwargs = constraint(kind, value, param)
        schema = kwargs.pop("json_schema", None)
        if schema is not None:
            self._schema = schema
            self._schema_path = param
        self._kwargs.update(kwargs)


def _vllm_fields(fields: _ConstraintFields, kinds: Sequence[str]) -> list[tuple[str, str, Any]]:
    """Return the kind, the path and the value of each of vLLM's fields that asks for something."""
    candidates = []
    for kind in kinds:
        value = getattr(fields.structured_outputs, kind, None)
        candidates.append((kind, f"structured_outputs.{kind}", value))
    for kind in kinds:
        value = getattr(fields, f"guided_{kind}", None)
        candidates.append((kind, f"guided_{kind}", value))
    return [
        (kind, path, value) for kind, path, value in candidates if value not in (None, False, "")
    ]


def _with_llguidance_options(schema: Json, **options: object) -> Json:
    """Return the schema with these options in its `x-guidance`, unless it sets them itself."""
    existing = schema.get("x-guidance")
    if isinstance(existing, dict):
        options.update(existing)
    return schema | {"x-guidance": options}
