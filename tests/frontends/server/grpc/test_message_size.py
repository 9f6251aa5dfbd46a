"""The protobuf gauge, against what the parser really allocates."""

import ctypes
import functools
import gc
from contextlib import suppress

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st
from smg_grpc_proto import vllm_engine_pb2 as smg

from engine import InvalidRequestError
from frontends._openengine.events import pb as openengine
from frontends._server.grpc.message_size import parsed_bytes
from frontends._triton.grpc import pb as triton

KINDS = [smg.GenerateRequest, openengine.GenerateRequest, triton.ModelInferRequest]
VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
FIXED_TYPES = {FieldDescriptor.TYPE_FLOAT: FIXED32, FieldDescriptor.TYPE_DOUBLE: FIXED64}
TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
INTEGER_TYPES = (FieldDescriptor.TYPE_UINT32, FieldDescriptor.TYPE_INT64)
WIDTHS = {VARINT: 1, FIXED32: 4, FIXED64: 8}
UNKNOWN = 1000  # no message has a field of this number
SLACK = 64 << 10  # the arena's last block may be nearly empty
LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated_bytes():
    """protobuf allocates with malloc, which tracemalloc does not see."""
    LIBC.mallinfo2.restype = MallocInfo
    counts = LIBC.mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def parsing_cost(data, kind):
    """Return the bytes that the parser holds where it ends, at a fault or at the end of `data`."""
    message = kind()
    gc.disable()
    try:
        before = allocated_bytes()
        with suppress(DecodeError):
            message.MergeFromString(data)
        return allocated_bytes() - before
    finally:
        gc.enable()


class CountingBytes(bytes):
    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += 1 if isinstance(found, int) else max(1, len(found))
        return found


def varint(value):
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + varint(value >> 7)


def tag(number, wire_type):
    return varint(number << 3 | wire_type)


def delimited(number, payload):
    return tag(number, DELIMITED) + varint(len(payload)) + payload


def group(number, payload):
    return tag(number, START_GROUP) + payload + tag(number, END_GROUP)


@st.composite
def known_field(draw, descriptor, depth):
    field = draw(st.sampled_from(list(descriptor.fields)))
    if field.message_type:
        return delimited(field.number, draw(valid_message(field.message_type, depth + 1)))
    count = draw(st.sampled_from([0, 1, 5, 129, 4097]))
    if field.type in TEXT_TYPES:
        return delimited(field.number, b"a" * count)
    wire_type = FIXED_TYPES.get(field.type, VARINT)
    number = b"\x01" * WIDTHS[wire_type]
    if draw(st.booleans()):
        return delimited(field.number, number * count)
    return tag(field.number, wire_type) + number


@st.composite
def unknown_field(draw, descriptor):
    """The parser skips a group, whatever the numbers of the fields in it."""
    number = draw(st.sampled_from([UNKNOWN, *descriptor.fields_by_number]))
    noise = draw(st.binary(max_size=8) | st.just(tag(UNKNOWN, DELIMITED) + varint(2**30)))
    forms = [
        group(UNKNOWN, delimited(number, noise)),
        group(number, group(number, b"") + delimited(number, noise)),
        delimited(UNKNOWN, noise),
        tag(number, FIXED64) + bytes(8),
        tag(number, VARINT) + varint(2**64 - 1),
    ]
    return draw(st.sampled_from(forms))


@st.composite
def valid_message(draw, descriptor, depth=0):
    """Return a message as bytes, in any of the encodings that the parser accepts."""
    if depth > 4 or not descriptor.fields:
        return b""
    data = b""
    for _ in range(draw(st.integers(0, 3))):
        is_known = draw(st.integers(0, 3)) < 3
        field = draw(known_field(descriptor, depth) if is_known else unknown_field(descriptor))
        data += field * min(draw(st.sampled_from([1, 2, 65])), 1 + 4096 // len(field))
    return data


def repeated(data):
    """Messages that are joined are merged, so this one is valid if `data` is, and large."""
    return data * (1 + 8192 // max(len(data), 1))


def paths(descriptor, seen=()):
    """Yield the fields that lead to each field, at any depth."""
    for field in descriptor.fields:
        yield [field]
        if field.message_type and field not in seen:
            for rest in paths(field.message_type, (*seen, field)):
                yield [field, *rest]


def nested(parents, data):
    for parent in reversed(parents):
        data = delimited(parent.number, data)
    return data


@functools.cache
def costly_ending(kind):
    """Return a long list of integers, which shows whether the gauge has lost its place."""
    for path in paths(kind.DESCRIPTOR):
        if path[-1].is_repeated and path[-1].type in INTEGER_TYPES:
            return nested(path, b"\x01" * 2**16)
    raise AssertionError("the message has no list of integers")


def assert_gauged(data, kind):
    counting = CountingBytes(data)
    try:
        figure = parsed_bytes(counting, kind)
    except InvalidRequestError as error:
        assert "a map's entry" in str(error)
        return
    assert counting.num_read <= 30 * len(data)  # a varint is read from a slice of ten
    assert len(data) <= figure
    # The least of a few, as other threads allocate too.
    assert any(parsing_cost(data, kind) <= figure + SLACK for _ in range(3))


pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(data=st.data())
def test_a_valid_message_costs_no_more_than_its_figure(kind, data):
    message = repeated(data.draw(valid_message(kind.DESCRIPTOR)))
    kind.FromString(message)
    assert_gauged(message, kind)
    assert_gauged(message + costly_ending(kind), kind)
    at = data.draw(st.integers(0, len(message)))
    assert_gauged(message[:at] + data.draw(st.binary(max_size=3)) + message[at + 1 :], kind)


@given(st.sampled_from(KINDS), st.binary(max_size=64))
@example(KINDS[0], b"\xff")
@example(KINDS[0], tag(1, START_GROUP))
@example(KINDS[0], tag(1, END_GROUP))
def test_arbitrary_bytes_cost_no_more_than_their_figure(kind, data):
    assert_gauged(data, kind)
    assert_gauged(repeated(data), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_crowd_of_any_one_field_costs_no_more_than_its_figure(kind):
    for *parents, field in paths(kind.DESCRIPTOR):
        if not field.is_repeated:
            continue
        if field.message_type and field.message_type.GetOptions().map_entry:
            entries = (delimited(1, b"%x" % key) for key in range(1025))
            data = b"".join(delimited(field.number, entry) for entry in entries)
        elif field.message_type or field.type in TEXT_TYPES:
            data = delimited(field.number, b"") * 1025
        else:  # a list has just doubled at this length
            data = delimited(field.number, b"\x01" * (2**16 + 8))
        assert_gauged(nested(parents, data), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_anywhere_costs_no_more_than_its_figure(kind):
    text = b"a" * 17_000  # just over half of a block of the arena
    for *parents, field in paths(kind.DESCRIPTOR):
        unknown = delimited(UNKNOWN, text) + delimited(field.number, b"")
        assert_gauged(nested(parents, unknown) * 16, kind)
        if field.type in TEXT_TYPES:
            assert_gauged(nested([*parents, field], text) * 16, kind)


@pytest.mark.parametrize("extra", [delimited(3, b""), tag(1, VARINT) + b"\0", group(2, b"")])
def test_a_maps_entry_may_hold_only_its_key_and_value(extra):
    kind = triton.ModelInferRequest
    parameters = kind.DESCRIPTOR.fields_by_name["parameters"].number
    entry = delimited(1, b"a" * 2**17) + delimited(2, b"")
    assert parsed_bytes(delimited(parameters, entry), kind) < 3 * len(entry)
    with pytest.raises(InvalidRequestError, match="a map's entry"):
        parsed_bytes(delimited(parameters, entry + extra), kind)


def test_a_group_hides_nothing_that_follows_it():
    kind = triton.ModelInferRequest
    inputs = kind.DESCRIPTOR.fields_by_name["inputs"].number
    decoy = group(UNKNOWN, delimited(inputs, tag(UNKNOWN, DELIMITED) + varint(2**30)))
    data = decoy + delimited(inputs, b"") * 20_000
    assert len(kind.FromString(data).inputs) == 20_000
    assert parsing_cost(data, kind) > 10 * len(data)
    assert_gauged(data, kind)
