"""Every release must run the committed export. If this fails, fix the code and leave the fixture."""

import json
import shutil

import numpy as np

from ppfleetx.core import InferenceEngine
from ppfleetx.generation import Sampling
from ppfleetx.serving import load_generator
from tests.support.runs import FIXTURES

EXPORT = FIXTURES / "export_v1/export"
EXPECTED = json.loads((FIXTURES / "export_v1/expected.json").read_text())
PROMPTS, TOKENS = ([case[key] for case in EXPECTED["greedy"]] for key in ("prompt", "tokens"))


def test_it_generates_the_tokens_of_transformers():
    assert InferenceEngine(EXPORT).predict([PROMPTS])["ids"].tolist() == TOKENS
    generator = load_generator(EXPORT)
    assert [one.token_ids for one in generator.generate(PROMPTS, Sampling(max_new_tokens=12, temperature=0))] == TOKENS
    chat = generator.chat_prompt([{"role": "user", "content": "hi"}])
    assert generator.tokenizer.decode(chat, special_tokens=True) == "u:hi<|endoftext|>a:"


def test_without_generation_it_gives_the_logits_of_transformers_and_unknown_keys_are_ignored(tmp_path):
    manifest = shutil.copytree(EXPORT, tmp_path / "export") / "export.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"generation": None, "added_later": 1}))
    logits = InferenceEngine(tmp_path).predict({"input_ids": EXPECTED["inputs"]})["logits"]
    np.testing.assert_allclose(logits[..., :2], EXPECTED["first_logits"], rtol=0, atol=1e-4)
