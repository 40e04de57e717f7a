import json

import numpy as np
import pytest

from ppfleetx.cli.main import main
from ppfleetx.core import EagerEngine, InferenceEngine
from ppfleetx.errors import ConfigError
from ppfleetx.models import build_module
from tests.support.decoding import assert_greedy, fixture_model, greedy_cases, log_probabilities
from tests.support.runs import tiny_settings, write_config


def settings(folder, **generation):
    return tiny_settings(folder / "run", Model__module="GPTGenerationModule", Generation=generation)


def test_predict_continues_each_rows_prompt(tmp_path):
    model, tokenizer = fixture_model("gpt2")
    rows = [{"text": "Hello"}, {"prompt": "A question", "response": " its answer"}, {"input_ids": [7, 8, 9]}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = settings(tmp_path, decode_strategy="greedy_search", max_dec_len=5)
    config["Data"]["Test"]["dataset"]["path"] = str(tmp_path / "rows.jsonl")
    config["Global"]["micro_batch_size"] = 2
    predictions = EagerEngine(config, build_module(config), mode="predict").predict()
    prompts = [tokenizer.encode("Hello"), tokenizer.encode("A question"), [7, 8, 9]]
    for prompt, prediction in zip(prompts, predictions, strict=True):
        (ids,) = prediction["ids"]
        assert (len(ids), prediction["text"]) == (5, [tokenizer.decode(ids)])
        assert_greedy(model, prompt, ids)


def test_generate_takes_the_checkpoints_weights_in_a_script_that_does_not_load(tmp_path):
    config = settings(tmp_path, decode_strategy="greedy_search", max_dec_len=12)
    EagerEngine(config, build_module(config)).save()
    EagerEngine(config, module := build_module(config), mode="eval")
    case = greedy_cases("gpt2")[0]
    assert module.generate([case["prompt"]]) == [module.tokenizer.decode(case["tokens"])]


def test_the_export_samples_what_the_module_does(tmp_path, capsys):
    model, tokenizer = fixture_model("gpt2")
    config = settings(tmp_path, top_k=50, top_p=0.75, min_dec_len=6, max_dec_len=6, num_return_sequences=2)
    module = build_module(config)
    with pytest.raises(ConfigError, match="no weights yet"):
        module.generate("Hi")
    engine = EagerEngine(config, module, mode="export")
    texts = module.generate(["Hi", "Hello"])
    assert len(set(texts)) == 4
    assert module.generate("Hello") == texts[2:]

    inference = InferenceEngine(engine.export())
    assert (inference.input_names(), inference.output_names()) == (["input_ids"], ["ids", "scores"])
    outputs = inference.predict([[tokenizer.encode("Hi"), tokenizer.encode("Hello")]])
    assert [tokenizer.decode(row) for row in outputs["ids"]] == texts
    first = outputs["ids"][0].tolist()
    expected = log_probabilities(model, tokenizer.encode("Hi") + first[:-1])[1:][np.arange(6), first].mean()
    assert outputs["scores"][0, 0] == pytest.approx(expected, abs=1e-4)

    path = write_config(tmp_path / "config.yaml", config)
    first_row = map(tokenizer.decode, engine.predict()[0]["ids"])
    capsys.readouterr()
    assert main(["inference", "-c", path]) == 0
    assert "\n".join(first_row) in capsys.readouterr().out
