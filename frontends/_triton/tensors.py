"""Defines the model's input and output tensors, and their encodings. Any thread may call it."""

import math
import struct
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine import InvalidRequestError

TensorValues = list[Any]

# These two tables give the datatype of each tensor.
INPUTS = MappingProxyType(
    {
        "text_input": "BYTES",
        "image_url": "BYTES",
        "streaming": "BOOL",
        "stop": "BOOL",
        "sampling_param_max_tokens": "INT32",
        "sampling_param_top_k": "INT32",
        "sampling_param_best_of": "INT32",
        "sampling_param_temperature": "FP32",
        "sampling_param_top_p": "FP32",
        "sampling_param_frequency_penalty": "FP32",
        "sampling_param_presence_penalty": "FP32",
        "sampling_param_seed": "UINT64",
        "sampling_param_stop": "BYTES",
        "sampling_param_exclude_input_from_output": "BOOL",
        "sampling_param_return_perf_metrics": "BOOL",
        "return_finish_reason": "BOOL",
        "return_stop_reason": "BOOL",
        "return_cumulative_logprob": "BOOL",
    }
)
OUTPUTS = MappingProxyType(
    {
        "text_output": "BYTES",
        "finish_reason": "BYTES",
        "stop_reason": "BYTES",
        "cumulative_logprob": "FP32",
    }
)
# Every other input holds exactly one value.
LIST_INPUTS = ("image_url", "sampling_param_stop")

_MAX_VALUES = 4096
# In the binary form, each string follows its length.
_LENGTH_FORMAT = "<I"
_STRUCT_FORMATS = {"BOOL": "<?", "INT32": "<i", "UINT64": "<Q", "FP32": "<f"}
_PYTHON_TYPES = {
    "BYTES": str,
    "BOOL": bool,
    "INT32": int,
    "UINT64": Annotated[int, msgspec.Meta(ge=0)],
    "FP32": float,
}


def datatype_of(name: str) -> str:
    """Return the datatype of an input, or refuse a name that is not one."""
    if name not in INPUTS:
        raise InvalidRequestError(f"there is no input {name[:60]!r}; they are {', '.join(INPUTS)}")
    return INPUTS[name]


def read_tensor(
    name: str, datatype: str, shape: Sequence[int], data: Sequence[Any] | memoryview
) -> TensorValues:
    """Validate an input tensor, and return its values. A memoryview holds their binary form."""
    if datatype != datatype_of(name):
        raise InvalidRequestError(f"the datatype must be {INPUTS[name]}", name)
    if len(shape) > 2 or min(shape, default=0) < 0 or math.prod(shape) > _MAX_VALUES:
        raise InvalidRequestError(f"the shape must be [n], with n up to {_MAX_VALUES}", name)
    num_values = math.prod(shape)
    try:
        if isinstance(data, memoryview):
            data = list(_unpack(datatype, num_values, data))
        elif len(shape) == 2 and len(data) == 1 and isinstance(data[0], list):
            data = data[0]  # JSON may be nested as the shape is.
        if len(data) != num_values:
            raise ValueError("the number of values is wrong")
        values = [_decode_if_bytes(value) for value in data]
    except UnicodeError:
        raise InvalidRequestError("must be UTF-8", name) from None
    except (ValueError, struct.error):
        raise InvalidRequestError(f"the data does not fit the shape {list(shape)}", name) from None
    return read_values(name, values)


def read_values(name: str, values: TensorValues) -> TensorValues:
    """Validate the number and the type of an input's values, and return them as that type."""
    python_type: Any = _PYTHON_TYPES[datatype_of(name)]
    if name in LIST_INPUTS:
        if len(values) > _MAX_VALUES:
            raise InvalidRequestError(f"must hold at most {_MAX_VALUES} values", name)
    elif len(values) != 1:
        raise InvalidRequestError("must hold exactly one value", name)
    try:
        return [msgspec.convert(value, python_type) for value in values]
    except msgspec.ValidationError as error:
        raise InvalidRequestError(str(error), name) from None


def _decode_if_bytes(value: Any) -> Any:
    if isinstance(value, bytes | memoryview):
        return str(value, "utf-8")
    return value


def _unpack(datatype: str, num_values: int, data: memoryview) -> Iterator[Any]:
    """Yield the values in a tensor's binary form, which must fill `data` exactly."""
    offset = 0
    for _ in range(num_values):
        if datatype == "BYTES":
            [length] = struct.unpack_from(_LENGTH_FORMAT, data, offset)
            offset += struct.calcsize(_LENGTH_FORMAT)
            yield data[offset : offset + length]
            offset += length
        else:
            [value] = struct.unpack_from(_STRUCT_FORMATS[datatype], data, offset)
            offset += struct.calcsize(_STRUCT_FORMATS[datatype])
            yield value
    if offset != len(data):
        raise ValueError("the values do not end where the data does")


def pack(value: str | float) -> bytes:
    """Return the binary form of an output tensor, which always has one value."""
    if isinstance(value, str):
        data = value.encode()
        return struct.pack(_LENGTH_FORMAT, len(data)) + data
    return struct.pack(_STRUCT_FORMATS["FP32"], value)
