import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx.checkpoint import manifest, open_checkpoint
from ppfleetx.checkpoint.files import Damaged
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import CheckpointError
from tests.support.snapshots import WEIGHTS_FILE, assert_holds, names, read_all, resume, save, snapshot


def rewrite(folder, change):
    """Change a manifest, and give it the right checksum."""
    path = folder / "manifest.json"
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps({**fields, "checksum": manifest.checksum(fields)}))


def weight(fields):
    return fields["learners"]["main"]["weights"]["w"]


@settings(max_examples=400)
@given(st.lists(st.integers(1, 4), max_size=3).map(tuple), st.data())
def test_coverage_agrees_with_counting_elements(shape, data):
    boxes = [Box.whole(shape)]
    for _ in range(data.draw(st.integers(0, 6)) if shape else 0):
        box = boxes.pop(data.draw(st.integers(0, len(boxes) - 1)))
        axis = data.draw(st.integers(0, len(shape) - 1))
        start, length = box.offset[axis], box.shape[axis]
        cut = data.draw(st.integers(1, length))
        boxes += [
            part for part in (box.along(axis, start, cut), box.along(axis, start + cut, length - cut)) if part.size
        ]
    assert manifest.covers(shape, boxes)

    # Moving a box keeps the volume, so only a real check of overlaps sees it.
    moved = boxes.pop()
    for _ in range(data.draw(st.integers(0, 2))):
        boxes.append(Box(tuple(data.draw(st.integers(0, length - 1)) for length in shape), moved.shape))
    counts = np.zeros([2 * length for length in shape], int)
    for box in boxes:
        box.cut(counts)[...] += 1
    exact = (Box.whole(shape).cut(counts) == 1).all() and counts.sum() == np.prod(shape)
    assert manifest.covers(shape, boxes) == exact


@pytest.mark.parametrize("name", ["../outside", "sub/file", "..", "", "a\\b", "nul\0", "ABSOLUTE"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    outside = tmp_path / "outside"
    outside.write_bytes(b"")
    name = str(outside) if name == "ABSOLUTE" else name
    first = save(tmp_path, 1)
    rewrite(first, lambda fields: fields["files"].update({name: {"size": 0, "crc32": []}}))
    with pytest.raises(Damaged, match="is not the name of a file"):
        open_checkpoint(first)
    save(tmp_path, 2, keep_last=1)
    assert outside.exists()


WRONG = {
    "unlisted file": lambda fields: weight(fields)["slices"][0].update(file="../w.safetensors"),
    "gap": lambda fields: weight(fields).update(shape=[6, 7]),
    "twice": lambda fields: weight(fields)["slices"].append(weight(fields)["slices"][0]),
    "huge": lambda fields: [part.update(shape=[2**40, 7]) for part in (weight(fields), *weight(fields)["slices"])],
    "other shape": lambda fields: [part.update(shape=[7, 5]) for part in (weight(fields), *weight(fields)["slices"])],
    "other type": lambda fields: weight(fields).update(dtype="I32"),
    "unknown type": lambda fields: weight(fields).update(dtype="object"),
    "negative": lambda fields: weight(fields)["slices"][0].update(offset=[-1, 0]),
    "no checksums": lambda fields: fields["files"][WEIGHTS_FILE].update(crc32=[]),
    "no blocks": lambda fields: fields.update(block_bytes=0),
    "step as text": lambda fields: fields.update(step="1"),
    "no learners": lambda fields: fields.pop("learners"),
    "meta as a number": lambda fields: fields["learners"]["main"].update(meta=1),
    "no version": lambda fields: fields.pop("format_version"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_manifest_gives_no_values(tmp_path, kind):
    folder = save(tmp_path, 1)
    rewrite(folder, WRONG[kind])
    with pytest.raises(Damaged, match=str(folder)):
        read_all(open_checkpoint(folder).weights())


def test_no_change_to_one_byte_goes_unseen(tmp_path):
    folder = save(tmp_path, snapshot(1, config={"rate": 0.25}, metric=1.5))
    path = folder / "manifest.json"
    original = path.read_bytes()
    for position, byte in enumerate(original):
        path.write_bytes(original[:position] + bytes([byte ^ 1]) + original[position + 1 :])
        with pytest.raises(CheckpointError):
            open_checkpoint(folder)


def test_size_and_depth_are_limited(tmp_path):
    folder = save(tmp_path, 1)
    os.truncate(folder / "manifest.json", manifest.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(Damaged, match="larger than any manifest"):
        open_checkpoint(folder)
    (folder / "manifest.json").write_text("[" * 200_000)
    with pytest.raises(Damaged, match="is damaged"):
        open_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_save_a_manifest_again(tmp_path, encoding):
    path = save(tmp_path, snapshot(1, config={"name": "模型", "rate": 1e-5})) / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_holds(resume(tmp_path), 1)


def test_keys_of_a_later_release_are_ignored(tmp_path):
    rewrite(save(tmp_path, 1), lambda fields: [part.update(added=1) for part in (fields, weight(fields))])
    assert_holds(resume(tmp_path), 1)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    newest = save(tmp_path, 1, 2)
    (newest / "manifest.json").write_text('{"format": "ppfleetx-checkpoint", "format_version": 2}')
    for opening in (resume, open_checkpoint):
        with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade ppfleetx"):
            opening(tmp_path)
    assert names(tmp_path) == ["epoch_0_step_1", "epoch_0_step_2"]
