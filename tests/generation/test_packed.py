"""Generation in one call to the CPU kernels, against transformers, the plain forward pass and NumPy."""

import dataclasses
import functools
import os
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest

from ppfleetx import device, ops
from ppfleetx.config.schema.model import LoraKeys
from ppfleetx.errors import ConfigError, ModuleError, RunError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.generation.decoder import PackedDecoder
from ppfleetx.generation.picking import Pick, pick
from ppfleetx.generation.sampling import Sampler, score
from ppfleetx.models.common import lora, native_decoder
from ppfleetx.models.common.blocks import MLP
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.ops.native import build
from ppfleetx.ops.native.library import kernels
from ppfleetx.serving import load_generator
from tests.support.decoding import FIXTURES, assert_scores, fixture_model, greedy, greedy_cases

pytestmark = pytest.mark.skipif(kernels() is None, reason="the CPU kernels cannot be built here")

DENSE = ["gpt2", "llama", "llama3", "qwen2", "qwen3", "ernie4_5", "gemma3", "mistral"]
SCORED = Sampling(max_new_tokens=4, ignore_eos=True, seed=0, logprobs=0)


def prompts(*lengths):
    return [np.random.default_rng(length).integers(0, 200, length).tolist() for length in lengths]


def scores(completions):
    return [[one.logprob for one in completion.logprobs] for completion in completions]


def randomize(parameters, scale=0.1):
    random = np.random.default_rng(0)
    for weight in parameters:
        weight.set_value(weight.numpy() + random.normal(0, scale, weight.shape).astype(np.float32))


def uneven(name):
    """No size is a multiple of a vector, and it is large enough for threads."""
    sizes = {"hidden_size": 150, "num_attention_heads": 3, "num_key_value_heads": 3 if name == "gpt2" else 1}
    sizes |= {"head_dim": 50, "ffn_hidden_size": 203, "vocab_size": 211, "max_position_embeddings": 128}
    paddle.seed(0)
    model = CausalLM(dataclasses.replace(fixture_model(name)[0].spec, num_layers=2, eos_ids=(), **sizes))
    randomize(model.parameters(), 0.05)
    for layer in model.sublayers(include_self=True):
        layer.training = False
    return model


@pytest.mark.parametrize("name", DENSE)
def test_each_dense_family_gives_the_tokens_of_transformers_without_its_layers(name):
    cases, generator = greedy_cases(name), load_generator(FIXTURES / name / "model")
    with mock.patch.object(MLP, "forward", side_effect=AssertionError):
        completions = generator.generate([case["prompt"] for case in cases], [greedy(len(c["tokens"])) for c in cases])
        (scored,) = generator.generate(prompts(50), SCORED)
    assert [completion.token_ids for completion in completions] == [case["tokens"] for case in cases]
    assert_scores(fixture_model(name)[0], scored)


def check_uneven(name):
    model, batch = uneven(name), prompts(1, 2, 3, 7, 31, 32, 33, 70, 100)
    together = Generator(model).generate(batch, [SCORED] * len(batch))
    for completion in together:
        assert_scores(model, completion)
    for completion in Generator(model, dtype="bfloat16").generate(batch[-2:], SCORED):
        assert_scores(model, completion, atol=0.05)
    try:
        for threads, rows in ((1, 1), (2, 2), (3, 4), (7, 5)):
            kernels().set_threads(threads)
            generator = Generator(model, max_batch_size=rows, prefix_cache_gb=0.01)
            for _ in range(2):  # the second time from the cache
                assert scores(generator.generate(batch, [SCORED] * len(batch))) == scores(together)
    finally:
        kernels().set_threads(device.threads())
    check_8_bits(model)


def check_8_bits(model):
    """It is the float32 model whose matrices were rounded by the formula."""
    packed = native_decoder.pack(model, "int8", device.host_array)
    tables = {id(model.embeddings.tokens.weight), id(model.head.weight)}
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "positions" not in name:
            values = weight.numpy()
            columns = values.T if id(weight) in tables else values
            for group in np.split(columns, range(32, len(columns), 32)):
                scale = (((np.abs(group).max(0) / 127).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
                group[:] = np.rint(group / scale) * scale
            weight.set_value(values)
    for ids in prompts(1, 3, 40):
        found = packed.logits([([], 0, ids)], range(len(ids)))
        np.testing.assert_allclose(found, model(paddle.to_tensor([ids])).numpy()[0], rtol=0, atol=1e-4)
    assert packed.nbytes < 0.45 * 4 * sum(weight.numpy().size for weight in model.parameters())


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_a_score_is_right_and_has_the_same_bits_in_any_batch_on_any_threads(name):
    check_uneven(name)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_narrow_weights_give_the_same_bits_in_any_batch_on_any_threads(storage):
    model, batch = uneven("qwen3"), prompts(1, 2, 3, 7, 31, 32, 33, 70, 100)
    decoder, found = PackedDecoder(model, "float32", native_decoder.pack(model, storage, device.host_array)), []
    try:
        for threads, rows in ((1, 1), (2, 9), (5, 3)):
            kernels().set_threads(threads)
            found.append(scores(Generator(decoder, max_batch_size=rows).generate(batch, SCORED)))
    finally:
        kernels().set_threads(device.threads())
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    "variant", ["avx2", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("avx512", "sse2"))]
)
def test_other_instruction_sets(variant):
    if variant not in build.supported_variants():
        pytest.skip(f"this processor has no {variant}")
    # OpenMP then gives fewer threads than were asked for.
    settings = {"PPFLEETX_KERNELS": variant, "OMP_WAIT_POLICY": "passive", "OMP_THREAD_LIMIT": "2"}
    script = "from tests.generation.test_packed import *; check_uneven('qwen3'); check_picking()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True, timeout=400)


@pytest.mark.parametrize("name, targets", [("llama", ["k", "v", "o", "gate"]), ("gpt2", ["all-linear"])])
def test_lora_counts_as_it_is_at_each_call(name, targets):
    model = uneven(name)
    lora.add_adapters(model, LoraKeys(rank=3, alpha=5, targets=targets))
    generator, seen = Generator(model), []
    assert model.packed("float32") is not None
    for _ in range(2):
        randomize(weight for weight in model.parameters() if weight.trainable)
        seen += generator.generate(prompts(9), SCORED)
        assert_scores(model, seen[-1])
    with lora.disabled(model):
        seen += generator.generate(prompts(9), SCORED)
    assert_scores(uneven(name), seen[-1])
    assert len({tuple(row) for row in scores(seen)}) == 3


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("by_layer", [False, True])
def test_no_prefix_is_reused_after_an_adapter_is_added_or_switched_or_a_layer_is_replaced(by_layer, busy):
    model, other = uneven("llama"), uneven("llama")
    if by_layer:
        model.norm.register_forward_pre_hook(lambda layer, inputs: None)
    generator = Generator(model, prefix_cache_gb=0.01)
    batch = generator.new_batch()
    if busy:
        batch.add(generator.prepare([1, 2], greedy(100)))

    def check():
        for cached in (0, 39):
            batch.add(completion := generator.prepare(*prompts(40), SCORED))
            while not completion.finish_reason:
                batch.step()
            assert len(batch) == busy
            assert completion.cached_tokens == cached
            assert_scores(model, completion)

    check()
    model.layers[0].mlp = other.layers[1].mlp
    check()
    lora.add_adapters(model, LoraKeys(rank=3, alpha=5, targets=["all-linear"]))
    randomize(weight for weight in model.parameters() if weight.trainable)
    check()
    with lora.disabled(model):
        check()
    check()
    if by_layer:  # The weights stay the same ones.
        model.layers[0].mlp.down = paddle.nn.Sequential(model.layers[0].mlp.down, paddle.nn.Sigmoid())
        check()


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[0].mlp.register_forward_post_hook(lambda layer, inputs, output: output * 2),
        lambda layers: layers.__delitem__(1),
    ],
)
def test_a_running_text_is_not_continued_by_kernels_that_no_longer_fit_the_model(change):
    model = uneven("llama")
    generator = Generator(model)
    batch = generator.new_batch()
    batch.add(generator.prepare([1, 2], greedy(9)))
    batch.step()
    change(model.layers)
    ops.weights_changed()
    for _ in range(2):
        with pytest.raises(ModuleError, match="changed during generation"):
            batch.step()
    assert_scores(model, generator.generate(prompts(5), SCORED)[0])


def test_a_layer_norm_without_a_bias_is_still_centred():
    model = uneven("gpt2")
    model.layers[0].mlp_norm.bias = None
    assert model.packed("float32") is not None
    assert_scores(model, Generator(model).generate(prompts(9), SCORED)[0])


class Doubled(MLP):
    def forward(self, hidden):
        return super().forward(hidden) * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.down.register_forward_post_hook(lambda layer, inputs, output: output * 2),
        lambda mlp: mlp.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2),
        lambda mlp: setattr(mlp, "forward", lambda hidden: hidden),
        lambda mlp: setattr(mlp, "__class__", Doubled),
        lambda mlp: setattr(mlp, "down", paddle.nn.Sequential(mlp.down, paddle.nn.Tanh())),
    ],
)
def test_a_users_hook_or_layer_runs_even_if_it_came_later(change):
    model = load_language_model(FIXTURES / "llama" / "model")[0]
    generator = Generator(model)
    before = generator.generate(prompts(5), SCORED)
    change(model.layers[1].mlp)
    after = generator.generate(prompts(5), SCORED)
    assert_scores(model, after[0])
    assert np.abs(np.subtract(scores(before), scores(after))).max() > 1e-3


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_weights_that_bfloat16_holds_take_half_the_memory_and_give_the_same_bits(name, monkeypatch):
    model = uneven(name)
    for weight in model.parameters():
        weight.set_value(weight.cast("bfloat16").cast("float32"))

    def run():
        texts = prompts(1, 3, 70, 9, 5, 6, 7, 8, 2)
        return scores(Generator(model).generate(texts, SCORED)), native_decoder.copy_of(model, "float32").nbytes

    narrow = run()
    with monkeypatch.context() as patch:
        patch.setattr("ppfleetx.ops.cpu.decoder.fits_bfloat16", lambda _: False)
        assert run() == (narrow[0], 2 * narrow[1])
    values = model.head.weight.numpy()
    values[-1, -1] *= 1 + 2**-20
    model.head.weight.set_value(values)
    assert run()[1] > narrow[1]


def test_a_patched_class_runs(monkeypatch):
    model = fixture_model("llama")[0]
    monkeypatch.setattr(MLP, "forward", functools.wraps(MLP.forward)(lambda self, hidden: hidden))
    assert_scores(model, Generator(model).generate(prompts(5), SCORED)[0])


def test_the_copy_lasts_only_while_there_is_work_and_is_not_made_without_room(monkeypatch, notices):
    model = fixture_model("llama")[0]
    generator = Generator(model)
    batch = generator.new_batch()
    batch.add(generator.prepare([1, 2], greedy(2)))
    batch.step()
    memory = weakref.ref(batch._sequences._model._memory[0])
    batch.step()
    assert memory() is None
    monkeypatch.setattr(device, "available_memory", lambda: 1000)
    assert_scores(model, generator.generate(prompts(5), SCORED)[0])
    assert len(notices) == 1 and "no room for a copy" in notices[0]


def test_8_bits_are_close_to_float32_and_nothing_else_is_loaded():
    generator = load_generator(FIXTURES / "llama" / "model", quantize="int8")
    assert not any(weight._is_initialized() for weight in generator._decoder._model.parameters())
    (completion,) = generator.generate(prompts(20), SCORED)
    assert_scores(fixture_model("llama")[0], completion, atol=0.15)
    with pytest.raises(AssertionError):
        assert_scores(fixture_model("llama")[0], completion)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8"])
def test_a_weight_that_is_no_number_shows_in_the_logits(storage):
    model = fixture_model("llama")[0]

    def read(weight):
        values = weight.numpy()
        values.flat[5] += np.nan if weight is model.layers[0].mlp.down.weight else 0
        return values

    assert np.isnan(native_decoder.pack(model, storage, read).logits([([], 0, [1])], [0])).all()


@pytest.mark.parametrize(
    "source, options, words",
    [
        ("mixtral/model", {}, r"8-bit weights: its layers\.0\.mlp "),
        ("export_v1/export", {}, "For int8, name the checkpoint"),
        ("llama/model", {"dtype": "bfloat16"}, "compute in float32"),
        ("llama/model", {"quantize": "int4"}, "Use int8"),
        ("llama/model", {"prefix_cache_gb": -1}, "prefix_cache_gb must be"),
    ],
)
def test_8_bits_are_refused_where_they_cannot_work(source, options, words):
    with pytest.raises(ConfigError, match=words):
        load_generator(FIXTURES / source, **{"quantize": "int8"} | options)


def check_picking():
    settings = [
        Sampling(seed=1, temperature=temperature, top_k=top_k, top_p=top_p)
        for temperature in (0, 1e-320, 0.7, 1, 50)
        for top_k in (0, 1, 40, 10**30)
        for top_p in (1, 0.8, 1e-9)
    ]
    make = functools.partial(Sampler, prompt_ids=[1], end_ids={2}, vocab_size=5003)
    ours, theirs = ([make(sampling, stream) for stream, sampling in enumerate(settings)] for _ in range(2))
    logits = np.random.default_rng(0).normal(0, 3, (4, 5003)).astype(np.float32)
    logits[1], logits[2], logits[3, :4000] = logits[1].round(), logits[2] - 200, -np.inf
    for row in (0, 1, 2, 3, 0, 1):
        found = pick(logits, [Pick(row, sampler, 0 if row else None) for sampler in ours])
        assert [token for token, _ in found] == [sampler.choose(logits[row]) for sampler in theirs]
        for token, scored in found if row else ():
            expected = score(logits[row], token, 0)
            assert (scored.rank, scored.logprob) == (expected.rank, pytest.approx(expected.logprob, abs=1e-5))
    for value in (np.nan, np.inf):
        logits[0, -1] = value
        with pytest.raises(RunError, match="not finite"):
            pick(logits, [Pick(0, ours[0], None)])


def test_the_kernel_picks_and_scores_as_numpy_does():
    check_picking()
