import dataclasses

import numpy as np
import paddle
import pytest

from ppfleetx.errors import ConfigError, DataError, RunError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models.common.causal_lm import CausalLM
from tests.support.decoding import assert_greedy, fixture_model, greedy, greedy_cases, log_probabilities


@pytest.fixture
def generator():
    return Generator(*fixture_model("llama"))


def test_the_cache_is_allocated_once_and_each_step_runs_one_token(generator, monkeypatch):
    model, steps = fixture_model("llama")[0], []
    hidden_states = model.hidden_states

    def recording(input_ids, position_ids, *, starts, cache):
        hidden = hidden_states(input_ids, position_ids, starts=starts, cache=cache)
        steps.append((tuple(input_ids.shape), [keys.data_ptr() for keys in cache.past(0)]))
        return hidden

    monkeypatch.setattr(model, "hidden_states", recording)
    generator.generate([[1, 2, 3], [4]], greedy(30))
    assert [shape for shape, _ in steps] == [(1, 4)] + [(2, 1)] * 29
    assert all(addresses == steps[1][1] for _, addresses in steps[1:])


def test_a_seed_fixes_a_completion_whatever_shares_its_batch(generator):
    sampling = Sampling(max_new_tokens=8, temperature=1.5, top_p=0.95, seed=7)
    alone = generator.generate(["ab"], sampling)[0].token_ids
    others = [Sampling(max_new_tokens=3), dataclasses.replace(sampling, seed=8), sampling]
    _, reseeded, among = generator.generate(["a longer one", "ab", "ab"], others)
    assert among.token_ids == alone != reseeded.token_ids
    assert len({tuple(completion.token_ids) for completion in generator.generate(["ab"] * 4, sampling)}) == 4


def test_the_end_token_is_kept_in_the_ids_and_left_out_of_the_text(generator):
    wants_to_end = Sampling(temperature=0, logit_bias={256: 100.0, 65: 50.0}, min_new_tokens=2)
    completion = generator.generate(["x"], wants_to_end)[0]
    assert (completion.token_ids, completion.finish_reason) == ([65, 65, 256], "stop")
    assert completion.text == generator.tokenizer.decode([65, 65])


def test_a_stop_string_or_token_ends_the_text(generator):
    case = greedy_cases("llama")[0]
    tokens, decode = case["tokens"], generator.tokenizer.decode
    by_text, by_id = generator.generate(
        [case["prompt"]] * 2, [greedy(12, stop=decode(tokens[4:6])), greedy(12, stop_token_ids=[tokens[3]])]
    )
    assert (by_text.text, by_text.token_ids, by_text.finish_reason) == (decode(tokens[:4]), tokens[:6], "stop")
    assert (by_id.text, by_id.token_ids, by_id.finish_reason) == (decode(tokens[:3]), tokens[:4], "stop")


def test_a_stream_joins_to_the_decoded_tokens(generator):
    sampling = Sampling(max_new_tokens=30, temperature=2, seed=1)
    completion = generator.generate(["héllo"], sampling)[0]
    assert "".join(generator.stream("héllo", sampling)) == generator.tokenizer.decode(completion.token_ids)


def test_generation_ends_when_the_context_is_full():
    model, _ = fixture_model("gpt2")
    nearly, full = Generator(model).generate([[3] * 60, [3] * 64], greedy(None))
    assert [len(nearly.token_ids), len(full.token_ids), nearly.finish_reason] == [5, 1, "length"]
    assert_greedy(model, nearly.prompt_ids, nearly.token_ids)


def test_only_a_chat_gets_the_template(generator):
    encode = generator.tokenizer.encode
    assert generator.chat_prompt([{"role": "user", "content": "hi"}]) == [*encode("u:hi"), 256, *encode("a:")]
    assert generator.encode("hi") == encode("hi")
    assert generator.encode("") == [256]


def test_a_model_in_training_generates_without_dropout_and_stays_in_training():
    spec = dataclasses.replace(fixture_model("gpt2")[0].spec, num_layers=1, hidden_dropout_prob=0.5)
    model = CausalLM(spec)
    completion = Generator(model).generate([[1, 2]], greedy(6, logprobs=0))[0]
    assert all(layer.training for layer in model.sublayers(include_self=True))
    assert paddle.is_grad_enabled()
    for layer in model.sublayers(include_self=True):
        layer.training = False
    expected = log_probabilities(model, [1, 2, *completion.token_ids[:-1]])[1:].max(-1)
    np.testing.assert_allclose([score.logprob for score in completion.logprobs], expected, atol=1e-4)

    model.norm.weight.set_value(np.full(model.norm.weight.shape, np.nan, np.float32))
    with pytest.raises(RunError, match="not finite"):
        Generator(model).generate([[1, 2]])


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("text", {}, "list of prompts"),
        ([[]], {}, "empty"),
        ([[1] * 65], {}, "65 tokens.*context is 64"),
        ([[257]], {}, "token 257"),
        ([[-1]], {}, "token -1"),
        ([[1.5]], {}, "list of token ids"),
        ([1, 2], {}, "list of token ids"),
        (["\udc80"], {}, "not valid Unicode"),
        ([[1]], {"logit_bias": {300: 1.0}}, "logit_bias has the token 300"),
    ],
)
def test_a_bad_prompt_is_refused(generator, prompts, settings, message):
    with pytest.raises(DataError, match=message):
        generator.generate(prompts, Sampling(**settings))


def test_text_needs_a_tokenizer():
    generator = Generator(fixture_model("llama")[0])
    for prompt, sampling in (("text", Sampling()), ([1], Sampling(stop="x"))):
        with pytest.raises(DataError, match="no tokenizer"):
            generator.generate([prompt], sampling)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": 0.5}, {"stop": [""]}, {"seed": -1}],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Sampling(**settings)
