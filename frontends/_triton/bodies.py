"""Reads and writes the HTTP bodies of Triton's `infer` and `generate`, on the event loop."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from engine import InvalidRequestError
from frontends._server.errors import json_response, typed
from frontends._triton.model import MODEL_VERSION
from frontends._triton.reply import OutputValues, TritonReply
from frontends._triton.request import TritonRequest, check_parameters
from frontends._triton.tensors import INPUTS, OUTPUTS, TensorValues, pack, read_tensor, read_values

# In a body with binary tensors, this header gives the length of the JSON that comes before them.
JSON_LENGTH_HEADER = "inference-header-content-length"


class _InputTensor(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[int], msgspec.Meta(max_length=8)]
    parameters: dict[str, Any] = {}
    data: Any = None


class _RequestedOutput(msgspec.Struct):
    name: str
    parameters: dict[str, Any] = {}


class _InferBody(msgspec.Struct):
    inputs: Annotated[list[_InputTensor], msgspec.Meta(max_length=len(INPUTS))]
    outputs: Annotated[list[_RequestedOutput], msgspec.Meta(max_length=len(INPUTS))] = []
    parameters: dict[str, Any] = {}
    id: str = ""


class _GenerateBody(msgspec.Struct):
    parameters: dict[str, Any] = {}
    id: str = ""


def read_infer(
    model: str, version: str, body: Mapping[str, Any], binary: memoryview
) -> tuple[TritonRequest, set[str]]:
    """Return the request in an `infer` body, and the names of the outputs it wants in binary."""
    fields: _InferBody = typed(body, _InferBody)
    check_parameters(fields.parameters)
    inputs = _read_inputs(fields.inputs, binary)
    for output in fields.outputs:
        check_parameters(output.parameters)
    output_names = [output.name for output in fields.outputs]
    request = TritonRequest(
        model=model, version=version, id=fields.id, inputs=inputs, outputs=output_names
    )
    return request, _binary_output_names(fields)


def _read_inputs(tensors: list[_InputTensor], binary: memoryview) -> dict[str, TensorValues]:
    """Return the values of each input. The binary inputs share out `binary` in their order."""
    inputs: dict[str, TensorValues] = {}
    for tensor in tensors:
        check_parameters(tensor.parameters)
        size = tensor.parameters.get("binary_data_size")
        data: memoryview | list[Any]
        if tensor.data is None and isinstance(size, int) and 0 <= size <= len(binary):
            data = binary[:size]
            binary = binary[size:]
        elif size is None and isinstance(tensor.data, list):
            data = tensor.data
        else:
            message = "needs a list, data, or a binary_data_size that lies within the body"
            raise InvalidRequestError(message, tensor.name[:60])
        if tensor.name in inputs:
            raise InvalidRequestError("is given twice", tensor.name)
        inputs[tensor.name] = read_tensor(tensor.name, tensor.datatype, tensor.shape, data)
    if binary:
        raise InvalidRequestError(f"{len(binary)} bytes of the body belong to no input")
    return inputs


def _binary_output_names(fields: _InferBody) -> set[str]:
    """Return the outputs to send in binary. An output's own setting overrides the request's."""
    is_binary = dict.fromkeys(OUTPUTS, fields.parameters.get("binary_data_output"))
    for output in fields.outputs:
        if "binary_data" in output.parameters:
            is_binary[output.name] = output.parameters["binary_data"]
    return {name for name, binary in is_binary.items() if binary}


def read_generate(model: str, version: str, body: Mapping[str, Any]) -> TritonRequest:
    """Return the request in a `generate` body, whose inputs are its fields or its `parameters`."""
    fields: _GenerateBody = typed(body, _GenerateBody)
    check_parameters(name for name in fields.parameters if name not in INPUTS)
    raw_inputs = {name: value for name, value in fields.parameters.items() if name in INPUTS}
    raw_inputs.update(body)

    inputs: dict[str, TensorValues] = {}
    for name, value in raw_inputs.items():
        if name not in ("id", "parameters"):
            values = value if isinstance(value, list) else [value]
            inputs[name] = read_values(name, values)
    return TritonRequest(model=model, version=version, id=fields.id, inputs=inputs)


def _identifying_fields(reply: TritonReply) -> dict[str, str]:
    fields = {"model_name": reply.model, "model_version": MODEL_VERSION}
    if reply.id:
        fields["id"] = reply.id
    return fields


def generate_body(reply: TritonReply, outputs: OutputValues) -> OutputValues:
    """Return the body of a `generate` response, or of one event of `generate_stream`."""
    return {**_identifying_fields(reply), **outputs}


def infer_response(reply: TritonReply, outputs: OutputValues, binary_outputs: set[str]) -> Response:
    """Return the response of `infer`, in which the data of `binary_outputs` follows the JSON."""
    tensors = []
    binary = b""
    for name, value in outputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": OUTPUTS[name], "shape": [1]}
        if name in binary_outputs:
            data = pack(value)
            binary += data
            tensor["parameters"] = {"binary_data_size": len(data)}
        else:
            tensor["data"] = [value]
        tensors.append(tensor)

    content = {**_identifying_fields(reply), "outputs": tensors}
    if not binary:
        return json_response(content)
    text = msgspec.json.encode(content)
    headers = {JSON_LENGTH_HEADER: str(len(text))}
    return Response(text + binary, headers=headers, media_type="application/octet-stream")
