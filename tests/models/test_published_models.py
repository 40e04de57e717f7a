"""Real models from the hub, against transformers."""

import numpy as np
import paddle
import pytest

from ppfleetx import ops
from ppfleetx.errors import ConfigError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import fill, load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.models.vit.model import ViT
from ppfleetx.serving import load_generator
from tests.support.decoding import greedy

pytestmark = pytest.mark.download
TEXT = "The capital of France is Paris, and the capital of Germany is"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def fetch(name):
    try:
        pretrained = Pretrained(name)
        return pretrained, pretrained.weights()
    except ConfigError as error:
        pytest.skip(str(error))


def assert_same_weights(torch, kind, name, converted):
    original, copy = (kind.from_pretrained(source).state_dict() for source in (name, converted))
    assert original.keys() == copy.keys()
    assert all(copy[key].dtype == value.dtype and torch.equal(copy[key], value) for key, value in original.items())


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_language_model(torch, transformers, tmp_path, name):
    fetch(name)
    ours, tokenizer = load_language_model(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer.encode(TEXT)
    ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
    with paddle.no_grad(), torch.no_grad(), ops.autocast("float32"):
        logits, wanted = ours(paddle.to_tensor(ids.numpy())).numpy(), theirs(ids).logits.numpy()
    print(f"{name}: logits differ by {np.abs(logits - wanted).max():.1e}")
    np.testing.assert_allclose(logits, wanted, rtol=0, atol=1e-3)
    assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == ids[0, len(prompt) :].tolist()
    for quantize, tolerance in ((None, 1e-3), ("int8", 0.5)):
        scoring = Sampling(max_new_tokens=0, prompt_logprobs=0)
        (scored,) = load_generator(name, quantize=quantize).generate(ids.tolist(), scoring)
        exact = torch.tensor(wanted[0, :-1]).log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        np.testing.assert_allclose([one.logprob for one in scored.prompt_logprobs], exact, rtol=0, atol=tolerance)
    assert (
        Generator(ours).generate([prompt], greedy(16))[0].token_ids[: ids.shape[1] - len(prompt)]
        == ids[0, len(prompt) :].tolist()
    )

    convert_to_hf(name, tmp_path)
    assert_same_weights(torch, transformers.AutoModelForCausalLM, name, tmp_path)
    for source in (name, tmp_path):
        assert transformers.AutoTokenizer.from_pretrained(source).encode(TEXT) == prompt


def test_vit(torch, transformers, tmp_path):
    name = "google/vit-base-patch16-224"
    pretrained, weights = fetch(name)
    with paddle.LazyGuard():
        ours = ViT(pretrained.spec)
    theirs = transformers.ViTForImageClassification.from_pretrained(name)
    images = np.random.default_rng(0).uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32)
    with paddle.no_grad(), torch.no_grad(), ops.autocast("float32"):
        logits = fill(ours, weights)(paddle.to_tensor(images)).numpy()
        wanted = theirs(torch.tensor(images)).logits.numpy()
    print(f"{name}: logits differ by {np.abs(logits - wanted).max():.1e}")
    np.testing.assert_allclose(logits, wanted, rtol=0, atol=1e-3)

    convert_to_hf(name, tmp_path)
    assert_same_weights(torch, transformers.ViTForImageClassification, name, tmp_path)
