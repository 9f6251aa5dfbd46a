"""The form of a reply: OpenAI's `response_format`, and vLLM's fields for the same."""

from types import MappingProxyType
from typing import Any, Literal

from engine import InvalidRequestError, Unsupported
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._server.constraints import constraint

_OWN = ("json_schema", "regex", "grammar")  # of `SamplingParams`
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


class _Schema(RequestObject, frozen=True):
    name: str | None = None
    schema: Json | None = None
    strict: bool = False


class ResponseFormat(RequestObject, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema: Json | None = None  # beside `json_object`, as llama.cpp takes it

    def read(self) -> tuple[Json | None, bool, str]:
        """The reply's schema if it has one, whether that is strict, and its place."""
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidRequestError("this field is required", "response_format.json_schema")
        for name, kind in (("json_schema", "json_schema"), ("schema", "json_object")):
            if getattr(self, name) is not None and self.type != kind:
                raise InvalidRequestError(f"needs the type {kind}", f"response_format.{name}")
        given = self.json_schema or _Schema(schema=self.schema)
        schema = {"type": "object"} if given.schema is None else given.schema
        place = "json_schema.schema" if self.json_schema else "schema"
        return None if self.type == "text" else schema, given.strict, f"response_format.{place}."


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


class ConstraintFields(RequestObject, frozen=True, kw_only=True):
    """`guided_json` is vLLM's older name for `structured_outputs.json`, and so on."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: _StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class OutputConstraint:
    """What a request's fields ask of the reply, which may be one thing at most.

    It is either a `schema`, which can stand beside tools, or one of the engine's own constraints.
    """

    def __init__(self, body: Json, sampling: Json) -> None:
        given = {name: body.get(name) for name in ConstraintFields.__struct_fields__}
        fields: ConstraintFields = read_as(given, ConstraintFields)
        self.schema, self.strict, self.place = fields.response_format.read()
        self._keywords = {name: sampling[name] for name in _OWN if name in sampling}
        params = ["response_format"] * (self.schema is not None) + list(self._keywords)
        for kind, param, value in _given(fields, *_KINDS):
            keywords = constraint(kind, value, param)
            if (schema := keywords.pop("json_schema", None)) is not None:
                self.schema, self.place = schema, f"{param}."
            self._keywords |= keywords
            params.append(param)
        if len(params) > 1:
            raise InvalidRequestError(f"cannot be combined with {params[0]}", params[1])
        self._param = params[0] if params else ""
        for _, param, pattern in _given(fields, "whitespace_pattern"):
            if self.schema is None:
                raise InvalidRequestError("needs a JSON schema beside it", param)
            spacing = {"whitespace_pattern": pattern, "item_separator": ",", "key_separator": ":"}
            self.schema = _with_options(self.schema, **spacing)

    def check_beside_tools(self) -> None:
        if self._keywords:
            raise InvalidRequestError("cannot be combined with tools", self._param)

    def alone(self) -> tuple[Json, dict[str, str]]:
        """Without tools: keywords for `SamplingParams`, and what the caller knows those as."""
        if self.schema is None:
            return self._keywords, dict.fromkeys(self._keywords, self._param)
        schema = self.schema if self.strict else _with_options(self.schema, lenient=True)
        return {"json_schema": schema}, {"json_schema": self._param, "json_schema.": self.place}


def _given(fields: ConstraintFields, *kinds: str) -> list[tuple[str, str, Any]]:
    """Each kind that asks for something, with its field and its value."""
    sources = (("structured_outputs.", fields.structured_outputs, ""), ("", fields, "guided_"))
    return [
        (kind, place + prefix + kind, value)
        for place, source, prefix in sources
        for kind in kinds
        if (value := getattr(source, prefix + kind, None)) not in (None, False, "")
    ]


def _with_options(schema: Json, **options: object) -> Json:
    """llguidance's, such as `lenient`, which passes over what cannot be enforced."""
    own = schema.get("x-guidance")
    return schema | {"x-guidance": options | (own if type(own) is dict else {})}
