import json
import os
import tracemalloc
from unittest import mock

import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.paddle
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ppfleetx.checkpoint import tensorfile
from ppfleetx.checkpoint.tensorfile import TensorFile, serialize
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import CheckpointError

DTYPES = st.sampled_from(["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
# Small enough that these arrays take every path of a large one.
TINY_CHUNKS = {"_CHUNK_BYTES": 64, "_LONG_ROW_BYTES": 16}


@given(ARRAYS, st.data())
def test_reads_any_region_of_what_the_library_wrote(tmp_path_factory, array, data):
    path = tmp_path_factory.getbasetemp() / "region.safetensors"
    safetensors.numpy.save_file({"a": np.ones(3, "f8"), "x": array}, path, metadata={"format": "pt"})
    offset = tuple(data.draw(st.integers(0, length)) for length in array.shape)
    ends = [data.draw(st.integers(start, length)) for start, length in zip(offset, array.shape, strict=True)]
    for box in (Box(offset, tuple(np.subtract(ends, offset).tolist())), Box.whole(array.shape)):
        with mock.patch.multiple(tensorfile, **TINY_CHUNKS):
            region = TensorFile(path).read("x", box)
        expected = box.cut(array).astype("f4" if array.dtype == "f2" else array.dtype)
        np.testing.assert_array_equal(region, expected, strict=True)


@given(st.lists(ARRAYS, max_size=3), st.booleans(), st.booleans())
def test_the_library_reads_what_we_write(given_arrays, transposed, big_endian):
    named = {f"é.{index}": array.T if transposed else array for index, array in enumerate(given_arrays)}
    order = ">" if big_endian else "<"
    with mock.patch.multiple(tensorfile, **TINY_CHUNKS):
        content = b"".join(serialize({name: a.astype(a.dtype.newbyteorder(order)) for name, a in named.items()}))
    loaded = safetensors.numpy.load(content)
    assert loaded.keys() == named.keys()
    for name, array in named.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_bfloat16_comes_back_as_float32(tmp_path):
    tensor = paddle.to_tensor(np.linspace(-3, 3, 24, dtype="f4").reshape(4, 6)).astype("bfloat16")
    safetensors.paddle.save_file({"x": tensor}, tmp_path / "f")
    region = TensorFile(tmp_path / "f").read("x", Box((1, 2), (2, 3)))
    np.testing.assert_array_equal(region, tensor.astype("float32").numpy()[1:3, 2:5], strict=True)


@pytest.mark.parametrize("box", [Box((0, 10), (4096, 8)), Box((100, 0), (8, 2048))])
def test_a_region_takes_little_more_memory_than_itself(tmp_path, box):
    safetensors.numpy.save_file({"x": np.ones((4096, 2048), "f4")}, tmp_path / "f")
    tracemalloc.start()
    region = TensorFile(tmp_path / "f").read("x", box)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert region.sum() == box.size
    assert peak < 10 * 2**20


def with_header(header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**fields):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **fields}


BROKEN = {
    "empty": b"",
    "git lfs pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "huge header": (2**62).to_bytes(8, "little") + b"{}",
    "not json": with_header(b"{\xff"),
    "deep json": with_header(b"[" * 100_000),
    "a list": with_header([1]),
    "truncated": with_header({"x": entry()}, b"\0" * 7),
    "trailing bytes": with_header({"x": entry()}, b"\0" * 9),
    "overlap": with_header({"x": entry(), "y": entry()}),
    "huge shape": with_header({"x": entry(shape=[2**40, 2**40])}),
    "negative shape": with_header({"x": entry(shape=[-1, -2])}),
    "negative offset": with_header({"x": entry(data_offsets=[-8, 0])}),
    "fractional offset": with_header({"x": entry(data_offsets=[0, 8.0])}),
    "no type": with_header({"x": {"shape": [2], "data_offsets": [0, 8]}}),
    "a list as type": with_header({"x": entry(dtype=[])}),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file_is_named(tmp_path, kind):
    (tmp_path / "f").write_bytes(BROKEN[kind])
    with pytest.raises(CheckpointError, match=f"{tmp_path}/f is not a complete safetensors file"):
        TensorFile(tmp_path / "f")


def test_wrong_requests_are_refused(tmp_path):
    path = tmp_path / "f"
    path.write_bytes(with_header({"x": entry(), "q": entry(dtype="F8_E4M3", data_offsets=[8, 10])}, b"\0" * 10))
    file = TensorFile(path)
    for name, box, message in [
        ("y", Box((0,), (2,)), "no tensor named y"),
        ("q", Box((0,), (2,)), "type F8_E4M3"),
        ("x", Box((1,), (2,)), "does not hold"),
        ("x", Box((0, 0), (1, 1)), "does not hold"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            file.read(name, box)
    os.utime(path, ns=(1, 1))
    with pytest.raises(CheckpointError, match="was replaced while"):
        file.read("x", Box((0,), (2,)))
