import enum
import io
import os
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from media import Audio, Video, content_hash
from tests.media.samples import make_image, scene

TEXT = st.text(st.characters(exclude_categories=()), max_size=3)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=3)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["list", "dict", "int", 0, 1, 1.0, 2**64, "x" * 300, b"x" * 300]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=6,
)
ARRAYS = arrays.arrays(
    st.sampled_from(["?", "u1", "<i2", ">i2", "<f4", ">f8", "c8"]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
)
PINNED = {
    "none": "9992c8bd11bb1cc2f66b046a152095891aba317b723c9280ce7d9b59893cb572",
    "nested": "8df0f7ed1e0e4a2ec46fc0ecd1cabf476b0d08ab15bf5f2dcdebf4fb515f7a38",
    "array": "02956b074a808353fff92e5a99652d3060eb9f6e56399cb969b40c5faaa214b0",
    "image": "27f1895e57dc38cb651c37f20f57e7ffc82c61fe2ce05998e37fd26715b4b027",
    "audio": "4672c7def61ecbd28a40e9316efffe61d6d474d8a6892aa359687d7cd171090a",
    "video": "c27c7e4bb38099b49fae38542bc72f768b8c4d528967c3c3f51dd7ce75cca852",
}


def pinned_values():
    audio = Audio(np.arange(4, dtype="<f4"), 16000)
    return {
        "none": None,
        "nested": {"b": [1, 2.5, True, b"x"], "a": ("é", -(2**70)), 3: "y" * 300},
        "array": np.arange(6, dtype="<i4").reshape(2, 3),
        "image": scene(4, 2),
        "audio": audio,
        "video": video(audio=audio),
    }


def video(**changes):
    clip = Video(np.zeros((2, 2, 2, 3), np.uint8), (0.0, 1.0), (0, 10), 10.0, 2.0, 20)
    return msgspec.structs.replace(clip, **changes)


def image(mode="P", size=(30, 100), palette=None, **info):
    result = Image.frombytes(mode, size, bytes(12000))
    if palette:
        result.putpalette(palette, "RGBA")
    result.info.update(info)
    return result


def assert_all_differ(*values):
    assert len({content_hash(value) for value in values}) == len(values)


def assert_all_equal(*values):
    assert len({content_hash(value) for value in values}) == 1


def spelled(value):
    """A second canonical form, written independently, to compare the hash with."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{k!r}:{spelled(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spelled, value)) + "]"
    return repr(value)


def respelled(value):
    if isinstance(value, dict):
        return {key: respelled(item) for key, item in reversed(value.items())}
    if isinstance(value, list):
        return tuple(map(respelled, value))
    if isinstance(value, bytes):
        return bytearray(value)
    return np.float64(value) if isinstance(value, float) else value


def test_digests_are_pinned_across_processes():
    assert {name: content_hash(value) for name, value in pinned_values().items()} == PINNED
    script = f"import media; print(media.content_hash({pinned_values()['nested']!r}))"
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.strip() == PINNED["nested"]


def test_encoding_is_the_documented_one():
    node = ["list", "a", 1, ["array", "|u1", [2], blake3(b"\0\1").digest()]]
    expected = blake3(msgspec.msgpack.encode(["foveal-content-1", node])).hexdigest()
    assert content_hash(["a", 1, np.arange(2, dtype=np.uint8)]) == expected


@given(st.lists(VALUES, max_size=8))
def test_hashes_are_equal_exactly_when_values_are(values):
    pairs = {(spelled(value), content_hash(value)) for value in values}
    assert len(pairs) == len({text for text, _ in pairs}) == len({digest for _, digest in pairs})


@given(VALUES)
def test_container_types_and_key_order_do_not_matter(value):
    assert_all_equal(value, respelled(value))


@given(ARRAYS)
def test_strides_do_not_matter_but_shape_and_type_do(array):
    spaced = np.stack([array, array], axis=-1, dtype=array.dtype)[..., 0]
    assert_all_equal(array, array.copy(order="F"), spaced)
    assert_all_differ(array, array[None], array.tobytes(), array.view(f"S{array.itemsize}"))


def test_lookalikes_differ():
    long = b"x" * 300
    assert_all_differ(
        *(None, True, False, 1, 0, 1.0, 0.0, -0.0, "1", b"1", "", b"", [], {}, [[]], [None]),
        *(["ab", "c"], ["a", "bc"], ["abc"], [["a"], "b"], ["a", ["b"]], ["a", "b"], [["a", "b"]]),
        *({"a": "b"}, {"b": "a"}, {1: 1}, {"1": 1}, ["dict", ["a", "b"]], ["list"]),
        *(2**64, ["int", hex(2**64)], -(2**64), "\ud83d\ude00", "😀", "\ud800"),
        *(long, long.decode(), blake3(long).digest(), ["bytes", blake3(long).digest()]),
        *(np.array(1), np.zeros(4, "<i2"), np.zeros(4, ">i2"), np.zeros(4, "<u2")),
        *(np.zeros((2, 2), "<i2"), np.zeros((0, 2)), np.zeros((2, 0))),
    )


def test_equivalent_scalars_and_buffers_are_equal():
    assert_all_equal(3, np.int8(3), np.uint64(3), enum.IntEnum("Three", {"A": 3}).A)
    assert_all_equal(0.5, np.float16(0.5), np.float32(0.5), np.float64(0.5))
    assert_all_equal(float("nan"), -float("nan"), np.float32("nan"))
    assert_all_equal(True, np.True_)
    assert_all_equal("a", np.str_("a"), enum.StrEnum("Letter", {"A": "a"}).A)
    for data in (b"ab", b"ab" * 999):
        doubled = bytes(byte for byte in data for _ in range(2))
        assert_all_equal(data, bytearray(data), memoryview(data), memoryview(doubled)[::2])


def test_images_differ_by_anything_that_changes_their_look():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_all_differ(
        *(image(), image(size=(100, 30)), image("L"), image("RGB"), image("YCbCr"), image("RGBA")),
        *(image(palette=b"\1\2\3\xff"), image(palette=b"\1\2\4\xff"), image(palette=b"\1\2\3\0")),
        *(image(transparency=0), image(transparency=1), image(transparency=b"\x80")),
        *(image(icc_profile=b"a"), image(exif=exif.tobytes()), np.asarray(image("L"))),
    )
    assert_all_equal(scene(), Image.open(io.BytesIO(make_image(dpi=(300, 300)))))


def test_last_pixel_of_a_large_image_counts():
    edited = scene(1500, 1500)
    edited.putpixel((1499, 1499), (0, 0, 0))
    assert_all_differ(scene(1500, 1500), edited)


def test_video_and_audio_differ_by_every_field():
    samples, frames = np.zeros(4, np.float32), video().frames
    assert_all_differ(
        *(video(), video(fps=5.0), video(duration=3.0), video(total_frames=21)),
        *(video(frame_indices=(0, 11)), video(timestamps=(0.0, 1.1)), video(frames=frames + 1)),
        *(video(audio=Audio(samples, 8000)), video(audio=Audio(samples, 16000))),
        *(frames, list(frames), Audio(samples, 8000), Audio(samples, 16000), [samples, 8000]),
    )
    assert_all_equal(video(), video(fps=10, duration=2))


def test_tensors_equal_arrays_of_the_same_content():
    import torch

    tensor = torch.arange(24.0).reshape(2, 3, 4).requires_grad_().permute(2, 0, 1)
    assert_all_equal(tensor, tensor.contiguous(), np.array(tensor.tolist(), np.float32))
    assert_all_equal(torch.tensor(True), np.array(True))
    assert_all_equal(torch.tensor([1j]).conj(), np.array([1j], np.complex64).conj())
    half = tensor.detach().bfloat16()
    assert_all_equal(half, half.contiguous())
    assert_all_differ(half, half + 1, half.view(torch.int16), half.view(torch.float16), tensor)
    with pytest.raises(TypeError):
        content_hash(torch.eye(2).to_sparse())


@pytest.mark.parametrize(
    "value",
    [
        object(),
        {1},
        1j,
        [range(2)],
        np.array([None]),
        np.zeros(1, "u1,u4"),
        np.ma.array([1], mask=[True]),
        np.timedelta64(1, "ns"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unknown_types_are_an_error(value):
    with pytest.raises(TypeError, match="cannot hash"):
        content_hash(value)


def test_large_payloads_are_not_copied():
    array = np.random.default_rng(0).integers(0, 256, (2, 4000, 4000), np.uint8)
    strided = array.transpose(0, 2, 1)
    values = [array, strided, array.tobytes(), "x" * 2**25, Image.fromarray(array[0])]
    tracemalloc.start()
    try:
        content_hash(values)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert_all_equal(strided, strided.copy(order="C"))
