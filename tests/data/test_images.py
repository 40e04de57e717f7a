import io
import random
import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from ppfleetx.config import resolve
from ppfleetx.data import GeneralClsDataset, ImageFolder, build_dataloader
from ppfleetx.data.datasets import transforms
from ppfleetx.errors import ConfigError, DataError
from tests.support.feeding import field, flat, read

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
NAMES = ["cat/1.png", "dog/old/my 狗, 2.PNG"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my images")
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True)
        Image.fromarray(PIXELS).save(folder / name)
    return folder


@pytest.fixture(scope="module")
def listed(root, tmp_path_factory):
    path = tmp_path_factory.mktemp("list") / "list.txt"

    def make(text, encoding="utf-8", **options):
        path.write_bytes(text.encode(encoding))
        return GeneralClsDataset(root, path, **options)

    return make


def test_an_evaluation_recipe_gives_the_formulas_pixels(listed):
    mean, std = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
    operations = [
        {"DecodeImage": {"to_rgb": True, "channel_first": False}},
        {"ResizeImage": {"resize_short": 6, "interpolation": "box", "backend": "pil"}},
        {"CenterCropImage": {"size": 4}},
        {"NormalizeImage": {"scale": "1.0/255.0", "mean": mean, "std": std, "order": ""}},
        {"ToCHWImage": None},
    ]
    image, label = listed("cat/1.png 3", transform_ops=operations)[0]
    halved = PIXELS.reshape(6, 2, 8, 2, 3).mean((1, 3))[1:5, 2:6]
    assert (image.dtype, label, label.dtype) == (np.float32, 3, np.int64)
    # Pillow rounds to a whole level after each axis.
    np.testing.assert_allclose((image.transpose(1, 2, 0) * std + mean) * 255, halved, atol=1.001, rtol=0)


def test_crops_and_flips_stay_within_their_settings():
    random.seed(0)
    numbered = np.arange(400, dtype=np.float32).reshape(20, 20, 1)
    crop = transforms.RandCropImage(10, scale=[0.25, 0.25], ratio=[1, 1])
    corners = set()
    for _ in range(600):
        part = crop(numbered)
        top, left = divmod(int(part[0, 0, 0]), 20)
        assert np.array_equal(part, numbered[top : top + 10, left : left + 10])
        corners.add((top, left))
    assert {top for top, _ in corners} == {left for _, left in corners} == set(range(11))
    for code, flipped in [(1, PIXELS[:, ::-1]), (0, PIXELS[::-1]), (-1, PIXELS[::-1, ::-1])]:
        results = {transforms.RandFlipImage(code)(PIXELS).tobytes() for _ in range(20)}
        assert results == {PIXELS.tobytes(), flipped.tobytes()}


def test_any_kind_of_file_decodes_to_upright_8_bit_pixels():
    def decode(image, decoder=None, form="PNG", **options):
        image.save(buffer := io.BytesIO(), form, **options)
        return (decoder or transforms.DecodeImage())(buffer.getvalue())

    gray, turned = PIXELS[:, :, 0], Image.Exif()
    turned[0x0112] = 6
    assert np.array_equal(decode(Image.fromarray(PIXELS).convert("RGBA")), PIXELS)
    assert np.array_equal(decode(Image.fromarray(gray.astype(np.uint16) * 257)), np.dstack([gray] * 3))
    assert np.array_equal(decode(Image.fromarray(PIXELS), exif=turned), np.rot90(PIXELS, -1))
    assert np.array_equal(decode(Image.fromarray(gray), transforms.DecodeImage(grayscale=True)), gray[:, :, None])
    assert np.array_equal(decode(Image.fromarray(PIXELS), transforms.DecodeImage(False, True))[0], PIXELS[:, :, 2])
    deep_pgm = b"P5 16 12 65535\n" + (gray.astype(np.uint16) * 257).astype(">u2").tobytes()
    assert np.array_equal(transforms.DecodeImage()(deep_pgm), np.dstack([gray] * 3))
    with pytest.raises(ValueError, match="32-bit pixels"):
        decode(Image.fromarray(gray / np.float32(255)), form="TIFF")


@given(
    st.sampled_from([(None, " "), (None, "\t"), ("space", "  "), (",", ","), (None, "; "), (None, ","), ("\\t", "\t")]),
    st.sampled_from(["{}", '"{}"']),
    st.sampled_from(["{}", "{}.0", "{:e}", '"{}"']),
    st.sampled_from(["\n", "\r\n", " \r\n\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from("/\\"),
)
def test_a_list_reads_the_same_however_it_was_saved(root, listed, delimiter, path, label, ending, encoding, slash):
    lines = (path.format(name.replace("/", slash)) + delimiter[1] + label.format(n) for n, name in enumerate(NAMES))
    dataset = listed("".join(line + ending for line in lines), encoding, delimiter=delimiter[0])
    assert [(dataset.path(n), dataset[n][1]) for n in range(len(dataset))] == [
        (str(root / name), n) for n, name in enumerate(NAMES)
    ]


@given(
    st.lists(st.sampled_from(["cat/1.png", " ", ",", '"', "1", "-", "\t", "\0", "x" * 300]), max_size=6), st.booleans()
)
def test_any_line_gives_a_sample_or_our_error(listed, parts, commas):
    try:
        assert listed("".join(parts), delimiter="," if commas else None)[0][1] >= 0
    except DataError as error:
        assert "list.txt" in str(error)


def test_several_labels_become_a_vector(listed):
    for line, delimiter in [("cat/1.png 0,2", None), ("cat/1.png 0, 2", None), ("cat/1.png,0,2", ",")]:
        assert listed(line, delimiter=delimiter, multi_label=True, class_num=3)[0][1].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("path label", "expected a path"),
        ("cat/1.png", "expected a path"),
        ("cat/1.png -1", "expected a path"),
        ("cat/1.png 1,2", "Set multi_label"),
        ("cat/2.png 1", "2.png does not exist"),
        ("cat/1.png 5", "the label is 5, but the model's class_num is 5"),
    ],
)
def test_a_wrong_line_is_named(listed, line, message):
    with pytest.raises(DataError, match=rf"list\.txt, line 3: .*{re.escape(message)}"):
        listed(f"cat/1.png 0\n\n{line}\n").check_fits(5)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ({"ResizeImg": {"size": 4}}, "Did you mean ResizeImage"),
        ({"ResizeImage": {"sise": 4}}, "sise"),
        ({"ResizeImage": None, "size": 4}, "indented under it"),
        ({"ResizeImage": {"size": 0}}, "above 0"),
        ({"NormalizeImage": {"scale": "1/2*3"}}, "is not a number"),
    ],
)
def test_a_wrong_transform_is_refused_before_reading(root, operation, message):
    with pytest.raises(ConfigError, match=message):
        ImageFolder(root, [operation])


def test_folders_are_classes_and_evaluation_keeps_the_training_labels(root, tmp_path, notices):
    (tmp_path / "dog").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "dog/1.jpg")
    (tmp_path / "dog/notes.txt").write_text("")
    sections = {
        mode: {
            "dataset": {"name": "ImageFolder", "root": str(folder), "transform_ops": [{"RandCropImage": {"size": 4}}]}
        }
        for mode, folder in [("Train", root), ("Eval", tmp_path)]
    }
    config = resolve({"Global": {"global_batch_size": 2}, "Data": sections})
    assert build_dataloader(config.Data, "Eval").dataset[0][1] == 1
    assert "left out 1 files" in notices[0]

    whole = read(build_dataloader(config.Data, "Train"), config, epochs=2)
    assert sorted(flat(field(whole, 1))) == [0, 0, 1, 1] and field(whole)[0] != field(whole)[1]
    assert field(read(build_dataloader(config.Data, "Train"), config, position=whole[0].position, epochs=2)) == field(
        whole[1:]
    )


def test_a_broken_image_or_an_unknown_class_is_named(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        ImageFolder(tmp_path)
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.jpg").write_text("<html>")
    with pytest.raises(DataError, match=r"cat/1\.jpg cannot be read as an image"):
        ImageFolder(tmp_path)[0]
    with pytest.raises(DataError, match="has the folder cat"):
        ImageFolder(tmp_path, classes=["dog"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_pillow_turns_it_wherever_its_tags_stand(orientation):
    image = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 9)
    (tags := Image.Exif())[0x0112] = orientation
    (chunk := PngImagePlugin.PngInfo()).add_text("Raw profile type exif", f"\nexif\n0\n{tags.tobytes().hex()}")
    for kind, options in [("PNG", {"pnginfo": chunk}), *((kind, {"exif": tags}) for kind in ("PNG", "JPEG", "TIFF"))]:
        image.save(file := io.BytesIO(), kind, **options)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        assert expected.shape[0] == (2 if orientation < 5 else 3)
        np.testing.assert_array_equal(transforms.DecodeImage()(file.getvalue()), expected)


def test_a_tag_of_the_wrong_type_does_not_stop_the_run():
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"72x\0")
    Image.new("RGB", (3, 2)).save(
        file := io.BytesIO(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4), dpi=(1, 1)
    )
    assert transforms.DecodeImage()(file.getvalue()).shape == (3, 2, 3)
