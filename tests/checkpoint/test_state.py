import json
import random

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx.checkpoint import open_checkpoint, state
from ppfleetx.errors import ModuleError
from tests.support.snapshots import names, save, snapshot

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.sampled_from(["$type", "value"]) | st.text() | st.integers() | st.tuples(st.integers())
VALUES = st.recursive(
    LEAVES | st.sets(st.integers(), max_size=1),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(VALUES)
def test_values_keep_their_types_through_strict_json(value):
    text = json.dumps(state.encode(value, {}), allow_nan=False)
    assert repr(state.decode(json.loads(text), None)) == repr(value)


def test_arrays_tensors_and_generators_come_back_exactly(tmp_path):
    python, numpy = random.Random(1), np.random.default_rng(2)
    arrays = [np.arange(6, dtype="u2").reshape(2, 3).T, np.float16(0.1), np.zeros((0, 2)), np.array([0.1], "f2")]
    tensors = [
        paddle.to_tensor([0.1, 3]).astype(dtype) for dtype in ("float32", "bfloat16", "float16", "int64", "bool")
    ]
    kept = {"python": python.getstate(), "numpy": numpy.bit_generator.state, "arrays": arrays, "tensors": tensors}
    loaded = open_checkpoint(save(tmp_path, snapshot(1, state=kept))).state()
    assert (loaded["python"], loaded["numpy"]) == (kept["python"], kept["numpy"])
    for before, after in zip(arrays + tensors, loaded["arrays"] + loaded["tensors"], strict=True):
        assert (type(after), after.dtype) == (type(before), before.dtype)
        np.testing.assert_array_equal(np.asarray(after), np.asarray(before), strict=True)


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"state": {"mine": [object()]}}, r"state\['mine'\]\[0\], a object"),
        ({"state": {"mine": np.array(["text"])}}, r"state\['mine'\], an array of type"),
        ({"state": {"mine": circular()}}, "contains itself"),
        ({"files": {"../outside": b""}}, "a path or a reserved name"),
        ({"files": {"manifest.json": b""}}, "a path or a reserved name"),
        ({"files": {"notes.txt": "text"}}, "Give bytes"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path, fields, message):
    with pytest.raises(ModuleError, match=message):
        save(tmp_path, snapshot(1, **fields))
    assert names(tmp_path) == []
