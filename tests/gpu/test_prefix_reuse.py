"""A group's prompt and a chat's earlier turns are computed once, and give what computing them again gives."""

from unittest import mock

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.generation import Generator, Sampling, sequences
from ppfleetx.generation.decoder import EagerDecoder
from ppfleetx.generation.prefix_cache import PrefixCache
from ppfleetx.models.hf.loading import load_language_model
from tests.support.decoding import FIXTURES, assert_scores, counting, each_decoder, fixture_model
from tests.support.on_device import every_device, grid, on_device

NAMES = ["llama", "gpt2", "gemma3"]


def drawn(count):
    return Sampling(max_new_tokens=count, ignore_eos=True, seed=0, logprobs=0)


def tokens(count, seed):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


@every_device("standin-cuda")
@on_device
def test_a_groups_prompt_is_computed_once_even_if_its_samples_wait(device):
    model = fixture_model("llama")[0]
    for decoder in each_decoder(model):
        with counting() as counts:
            completions = Generator(decoder, max_batch_size=3).generate([tokens(35, 0)] * 7, drawn(2))
        # A later round runs the last token again, for its logits.
        assert counts == [35, 3, 1, 3, 1, 1]
        for completion in completions:
            assert_scores(model, completion)


@grid("name", NAMES, {"cpu": NAMES, "standin-cuda": ["llama"]})
@on_device
def test_a_turn_computes_only_its_new_tokens(device, name):
    model = fixture_model(name)[0]
    for decoder in each_decoder(model):
        generator = Generator(decoder, prefix_cache_gb=0.01)
        first = generator.generate([tokens(33, 1), tokens(18, 2), tokens(20, 3)], [drawn(4), drawn(2), drawn(1)])
        texts = [one.prompt_ids + one.token_ids for one in first]
        # Two replies, a text that is asked again, one that was edited, and a new one.
        prompts = [texts[0] + tokens(24, 4), texts[1] + tokens(20, 5), texts[2][:20], [*texts[0][:17], 256], [7, 8]]
        with counting() as counts:
            second = generator.generate(prompts, drawn(3))
        assert [one.cached_tokens for one in second] == [36, 19, 19, 17, 0]
        padding = 4 if type(decoder) is EagerDecoder else 0
        assert sum(counts) == 25 + 21 + 1 + 1 + 2 + 2 * 5 + padding
        with mock.patch.object(sequences, "PROMPT_CHUNK", 4):
            third = generator.generate([second[1].prompt_ids + second[1].token_ids + tokens(9, 6)], drawn(2))
        assert third[0].cached_tokens == 42
        for completion in second + third:
            assert_scores(model, completion)
        (scored,) = generator.generate([texts[0]], Sampling(max_new_tokens=0, prompt_logprobs=0))
        assert (scored.cached_tokens, len(scored.prompt_logprobs)) == (0, 36)


@every_device("standin-cuda")
@on_device
def test_nothing_of_earlier_weights_is_reused(device):
    model, prompt = load_language_model(FIXTURES / "llama" / "model")[0], tokens(30, 0)
    weight = model.layers[0].attention.qkv.weight

    def load():
        weight.set_value(weight.numpy()[::-1].copy())
        ops.weights_changed()

    def scale():
        with paddle.no_grad():
            weight.scale_(1.5)

    for decoder in each_decoder(model):
        generator = Generator(decoder, prefix_cache_gb=0.01)
        generator.generate([prompt], drawn(2))
        for change in (load, scale):
            assert generator.generate([prompt], drawn(2))[0].cached_tokens == 29
            change()
            (completion,) = generator.generate([prompt], drawn(2))
            assert completion.cached_tokens == 0
            assert_scores(model, completion)

        batch = generator.new_batch()
        batch.add(generator.prepare(tokens(20, 1), drawn(2)))
        batch.step()
        load()
        batch.add(later := generator.prepare(prompt, drawn(2)))
        while batch.step():
            pass
        assert_scores(model, later)
        assert generator.generate([tokens(20, 1)], drawn(2))[0].cached_tokens == 0


def test_the_cache_keeps_to_its_budget_and_drops_what_was_used_longest_ago():
    cache, texts = PrefixCache(250), [tokens(20, seed) for seed in range(3)]
    for text in (texts[0][:18], texts[0], texts[0][:19], texts[1]):
        cache.add(text, np.zeros(100, np.uint8), 0)
    assert (cache.nbytes, cache.find(texts[0], 0)[1]) == (200, 20)
    cache.add(texts[2], np.zeros(100, np.uint8), 0)
    cache.add(tokens(20, 9), np.zeros(251, np.uint8), 0)
    assert (cache.nbytes, [cache.find(text, 0)[1] for text in texts]) == (200, [20, 0, 20])
