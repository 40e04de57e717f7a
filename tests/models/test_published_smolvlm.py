"""The published SmolVLM and its Pillow-based processor, against transformers."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from PIL import Image

from ppfleetx.data.text.images import ImageProcessor, image_slots
from ppfleetx.errors import ConfigError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import load_language_model

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings", [{}, {"do_resize": False}, {"do_image_splitting": False}, {"size": {"longest_edge": 37}, "resample": 2}]
)
def test_any_shape_is_cut_as_in_transformers(transformers, settings):
    settings = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}} | settings
    ours, theirs = ImageProcessor(**settings), transformers.Idefics3ImageProcessorPil(**settings)
    random = np.random.default_rng(0)
    for height, width in [(16, 16), (17, 16), (5, 90), (90, 5), *random.integers(5, 90, (40, 2))]:
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        wanted = theirs(images=image, return_row_col_info=True)
        assert ours.grid(*image.size) == (wanted["rows"][0][0], wanted["cols"][0][0])
        np.testing.assert_array_equal(ours.pixels(image), wanted["pixel_values"][0])


@pytest.mark.download
def test_pixels_logits_answer_and_conversion(transformers, tmp_path):
    import torch

    photo = Path(pytest.importorskip("matplotlib").get_data_path(), "sample_data", "grace_hopper.jpg")
    try:
        model, tokenizer = load_language_model(NAME)
    except ConfigError as error:
        pytest.skip(str(error))
    parts = [{"type": "image", "path": str(photo)}, {"type": "text", "text": "What is this person wearing?"}]
    messages = [{"role": "user", "content": parts}]
    convert_to_hf(NAME, tmp_path / "converted")

    for source, edge in ((tmp_path / "converted", None), (NAME, None), (NAME, 1024)):  # 17 tiles, and then 5.
        processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        size = {"size": {"longest_edge": edge}} if edge else {}
        inputs = processor(text=text, images=[Image.open(photo)], return_tensors="pt", **size)
        generator = Generator(model, tokenizer.resizing_images(edge))
        prompt = generator.chat_prompt(messages)
        assert prompt == inputs["input_ids"][0].tolist()
        np.testing.assert_array_equal(pixels := prompt.images[0].picture.pixels(), inputs["pixel_values"][0])

    kind = transformers.Idefics3ForConditionalGeneration
    theirs, copy = (kind.from_pretrained(one, dtype=torch.float32) for one in (NAME, tmp_path / "converted"))
    assert all(torch.equal(one, copy.get_parameter(name)) for name, one in theirs.named_parameters())
    with torch.no_grad(), paddle.no_grad():
        wanted = theirs(**inputs).logits.numpy()
        features = model.vision(paddle.to_tensor(pixels)), image_slots([prompt.images], len(prompt))[1]
        logits = model.head(model.hidden_states(paddle.to_tensor([list(prompt)]), image_features=features)).numpy()
    (answer,) = generator.generate([prompt], Sampling(max_new_tokens=16, temperature=0))
    print(f"{len(pixels)} tiles; logits differ by {np.abs(logits - wanted).max():.2g} of {np.abs(wanted).max():.3g}")
    print(answer.text)
    np.testing.assert_allclose(logits, wanted, atol=1e-4 * np.abs(wanted).max())
    assert answer.token_ids == copy.generate(**inputs, max_new_tokens=16, do_sample=False)[0, len(prompt) :].tolist()
