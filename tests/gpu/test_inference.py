"""A model is exported on the device, and the export runs there."""

import numpy as np
import paddle
from safetensors.numpy import load_file

from ppfleetx.core import EagerEngine, InferenceEngine
from ppfleetx.generation import Sampling
from ppfleetx.models import build_module
from ppfleetx.serving import load_generator
from tests.support.decoding import FIXTURES, greedy_cases
from tests.support.exporting import export, inputs_for
from tests.support.on_device import every_device, grid, on_device
from tests.support.runs import default_device


@grid("name", ["gpt2", "qwen3"], {"cpu": ["qwen3"], "standin-cuda": ["gpt2"]})
@on_device
def test_an_export_gives_the_logits_and_tokens_of_transformers(device, tmp_path, name):
    folder = export(tmp_path, name)
    expected, cases = load_file(FIXTURES / name / "logits.safetensors"), greedy_cases(name)
    logits = InferenceEngine(folder).predict(inputs_for(expected["inputs"]))["logits"]
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    samplings = [Sampling(max_new_tokens=12 - index, temperature=0, ignore_eos=True) for index in range(len(cases))]
    completions = load_generator(folder, device=default_device(), max_batch_size=2).generate(
        [case["prompt"] for case in cases], samplings
    )
    assert [c.token_ids for c in completions] == [case["tokens"][: 12 - index] for index, case in enumerate(cases)]


@every_device("cpu")
@on_device
def test_a_vit_gives_the_logits_of_transformers(device, tmp_path):
    config = {
        "Global": {"device": default_device()},
        "Engine": {"save_load": {"output_dir": str(tmp_path)}},
        "Model": {"module": "GeneralClsModule", "pretrained": str(FIXTURES / "vit/model")},
    }
    inference = InferenceEngine(EagerEngine(config, build_module(config), mode="export").export())
    expected = load_file(FIXTURES / "vit/logits.safetensors")
    (logits,) = inference.predict({"images": expected["inputs"]}).values()
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    halved = paddle.to_tensor(expected["inputs"]).astype("bfloat16")
    np.testing.assert_equal(inference.predict([halved]), inference.predict([halved.astype("float32").numpy()]))
