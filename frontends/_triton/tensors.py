"""The model's inputs and outputs, and their encodings."""

import math
import struct
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine import InvalidRequestError

Values = list[Any]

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
LISTS = ("image_url", "sampling_param_stop")  # every other input holds one value

_MAX_VALUES = 4096
_FORMATS = {"BOOL": "<?", "INT32": "<i", "UINT64": "<Q", "FP32": "<f"}
_TYPES = {
    "BYTES": str,
    "BOOL": bool,
    "INT32": int,
    "UINT64": Annotated[int, msgspec.Meta(ge=0)],
    "FP32": float,
}


def datatype_of(name: str) -> str:
    if name not in INPUTS:
        raise InvalidRequestError(f"there is no input {name[:60]!r}; they are {', '.join(INPUTS)}")
    return INPUTS[name]


def read_tensor(
    name: str, datatype: str, shape: Sequence[int], data: Sequence[Any] | memoryview
) -> Values:
    """`data` is the values, or as a memoryview, their binary form."""
    if datatype != datatype_of(name):
        raise InvalidRequestError(f"the datatype must be {INPUTS[name]}", name)
    if len(shape) > 2 or min(shape, default=0) < 0 or math.prod(shape) > _MAX_VALUES:
        raise InvalidRequestError(f"the shape must be [n], with n up to {_MAX_VALUES}", name)
    count = math.prod(shape)
    try:
        if isinstance(data, memoryview):
            data = list(_unpack(datatype, count, data))
        elif len(shape) == 2 and len(data) == 1 and isinstance(data[0], list):
            data = data[0]  # JSON may nest as the shape does
        if len(data) != count:
            raise ValueError
        texts = [str(v, "utf-8") if isinstance(v, bytes | memoryview) else v for v in data]
    except UnicodeError:
        raise InvalidRequestError("must be UTF-8", name) from None
    except (ValueError, struct.error):
        raise InvalidRequestError(f"the data does not fit the shape {list(shape)}", name) from None
    return read_values(name, texts)


def read_values(name: str, values: Values) -> Values:
    kind: Any = _TYPES[datatype_of(name)]
    if len(values) > _MAX_VALUES or (len(values) != 1 and name not in LISTS):
        most = f"at most {_MAX_VALUES} values" if name in LISTS else "exactly one value"
        raise InvalidRequestError(f"must hold {most}", name)
    try:
        return [msgspec.convert(value, kind) for value in values]
    except msgspec.ValidationError as error:
        raise InvalidRequestError(str(error), name) from None


def _unpack(datatype: str, count: int, data: memoryview) -> Iterator[Any]:
    at = 0
    for _ in range(count):
        form = _FORMATS.get(datatype, "<I")  # a string follows its length
        [value] = struct.unpack_from(form, data, at)
        at += struct.calcsize(form)
        if datatype == "BYTES":
            yield data[at : at + value]
            at += value
        else:
            yield value
    if at != len(data):
        raise ValueError


def pack(value: str | float) -> bytes:
    """The binary form of an output, which always has one value."""
    if isinstance(value, str):
        data = value.encode()
        return struct.pack("<I", len(data)) + data
    return struct.pack("<f", value)
