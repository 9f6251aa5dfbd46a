"""The HTTP bodies of `infer` and `generate`."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from engine import InvalidRequestError
from frontends._server.errors import json_response, typed
from frontends._triton.model import Inference, Outputs, Reply, check_parameters
from frontends._triton.tensors import INPUTS, OUTPUTS, Values, pack, read_tensor, read_values

JSON_LENGTH = "inference-header-content-length"


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[int], msgspec.Meta(max_length=8)]
    parameters: dict[str, Any] = {}
    data: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] = {}


class _Infer(msgspec.Struct):
    inputs: Annotated[list[_Input], msgspec.Meta(max_length=len(INPUTS))]
    outputs: Annotated[list[_Output], msgspec.Meta(max_length=len(INPUTS))] = []
    parameters: dict[str, Any] = {}
    id: str = ""


class _Generate(msgspec.Struct):
    parameters: dict[str, Any] = {}
    id: str = ""


def read_infer(
    model: str, version: str, body: Mapping[str, Any], binary: memoryview
) -> tuple[Inference, set[str]]:
    """The request, and the outputs that it wants in binary."""
    given: _Infer = typed(body, _Infer)
    check_parameters(given.parameters)
    inputs: dict[str, Values] = {}
    for tensor in given.inputs:
        check_parameters(tensor.parameters)
        data, size = tensor.data, tensor.parameters.get("binary_data_size")
        if isinstance(size, int) and 0 <= size <= len(binary) and data is None:
            data, binary = binary[:size], binary[size:]
        elif size is not None or not isinstance(data, list):
            message = "needs a list, data, or a binary_data_size that lies within the body"
            raise InvalidRequestError(message, tensor.name[:60])
        if tensor.name in inputs:
            raise InvalidRequestError("is given twice", tensor.name)
        inputs[tensor.name] = read_tensor(tensor.name, tensor.datatype, tensor.shape, data)
    if binary:
        raise InvalidRequestError(f"{len(binary)} bytes of the body belong to no input")
    in_binary = dict.fromkeys(OUTPUTS, given.parameters.get("binary_data_output"))
    for output in given.outputs:
        check_parameters(output.parameters)
        in_binary[output.name] = output.parameters.get("binary_data", in_binary.get(output.name))
    request = Inference(model, version, given.id, inputs, [output.name for output in given.outputs])
    return request, {name for name, wanted in in_binary.items() if wanted}


def read_generate(model: str, version: str, body: Mapping[str, Any]) -> Inference:
    """Each input is a field of the body, or of its `parameters`."""
    given: _Generate = typed(body, _Generate)
    check_parameters(name for name in given.parameters if name not in INPUTS)
    fields = {name: value for name, value in given.parameters.items() if name in INPUTS}
    inputs = {
        name: read_values(name, value if isinstance(value, list) else [value])
        for name, value in (fields | dict(body)).items()
        if name not in ("id", "parameters")
    }
    return Inference(model, version, given.id, inputs)


def head(reply: Reply) -> dict[str, str]:
    return {"model_name": reply.model, "model_version": "1"} | (
        {"id": reply.id} if reply.id else {}
    )


def infer_response(reply: Reply, outputs: Outputs, in_binary: set[str]) -> Response:
    tensors, tail = [], b""
    for name, value in outputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": OUTPUTS[name], "shape": [1]}
        if name in in_binary:
            tail += (data := pack(value))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(data)}})
        else:
            tensors.append(tensor | {"data": [value]})
    content = {**head(reply), "outputs": tensors}
    if not tail:
        return json_response(content)
    text = msgspec.json.encode(content)
    return Response(text + tail, 200, {JSON_LENGTH: str(len(text))}, "application/octet-stream")
