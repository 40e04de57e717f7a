"""What decoding on an accelerator copies, casts and holds, and that it samples as the host does."""

import itertools
import math
from unittest import mock

import numpy as np
import paddle
import pytest

from ppfleetx.errors import RunError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.generation.picking import Pick, pick
from ppfleetx.generation.sampling import Sampler, score
from ppfleetx.ops import reference
from ppfleetx.serving import load_generator
from tests import standin
from tests.support import devices
from tests.support.decoding import fixture_model
from tests.support.on_device import EXHAUSTIVE, grid, on_device, run_on
from tests.support.runs import FIXTURES, default_device

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.2}
SETTINGS = [
    {"temperature": temperature, "top_k": top_k, "top_p": top_p, **more}
    for temperature, top_k, top_p, more in itertools.product(
        [0, 1e-320, 0.7, 2],
        [0, 5, 10**6],
        [1, 0.8],
        [{}, PENALTIES, {"logit_bias": {3: 9.0, 7: 12.5}, "min_new_tokens": 2, **PENALTIES}],
    )
]


@grid("size, settings", [(257, "all"), (257, "greedy"), (128_256, "all")], {"standin": [(257, "all")]})
@on_device
def test_tokens_and_scores_are_those_of_the_hosts_sampler(device, size, settings):
    chosen = [each for each in SETTINGS if settings == "all" or not each["temperature"]]
    ours, theirs = (
        [Sampler(Sampling(seed=1, **each), stream, [1, 2, 7], {7, 9}, size) for stream, each in enumerate(chosen)]
        for _ in range(2)
    )
    rng = np.random.default_rng(0)
    for _ in range(12 if size < 1000 else 3):
        logits = (rng.normal(0, 3, (4, size)) * 4).round().astype("f4") / 4  # With ties, as in half precision.
        logits[:, 0] = -np.inf
        picks = [Pick(index % 4, sampler, [None, 0, 3, 20, 1][index % 5]) for index, sampler in enumerate(ours)]
        *found, given = pick(paddle.to_tensor(logits), [*picks, Pick(2, 11, 2)])
        assert [token for token, _ in found] == [theirs[i].choose(logits[i % 4]) for i in range(len(theirs))]
        for (token, scored), (row, _, top) in zip([*found, given], [*picks, (2, 11, 2)], strict=True):
            assert (scored is None) == (top is None)
            if scored is not None:
                expected = score(logits[row], token, top)
                assert (scored.rank, list(dict(scored.top))) == (expected.rank, list(dict(expected.top)))
                assert scored.logprob == pytest.approx(expected.logprob, abs=1e-4)
                assert dict(scored.top) == pytest.approx(dict(expected.top), abs=1e-4)
    for value, sampler in itertools.product([np.nan, np.inf], [ours[0], ours[-1]]):
        logits[0, 5] = value
        with pytest.raises(RunError, match="not finite"):
            pick(paddle.to_tensor(logits), [Pick(0, sampler, None)])


def count_decoding(name):
    before = paddle.device.memory_allocated(paddle.get_device())
    served = load_generator(FIXTURES / name / "model", device=default_device(), dtype="bfloat16")
    weights = served._decoder._model.parameters()
    # Vectors stay in float32, and the allocator rounds each tensor up.
    allowed = sum(math.prod(w.shape) * (2 if w.ndim == 2 else 4) + 512 for w in weights)
    held = paddle.device.memory_allocated(paddle.get_device()) - before
    assert 2 * sum(math.prod(w.shape) for w in weights) <= held <= allowed

    casts = []
    for generator in (served, Generator(fixture_model(name)[0], dtype="bfloat16")):
        batch = generator.new_batch()
        for stream, more in enumerate([{"temperature": 0}, {"top_k": 9, "top_p": 0.9, "logprobs": 2, **PENALTIES}]):
            batch.add(generator.prepare([1, 2, 3][stream:], Sampling(ignore_eos=True, seed=0, **more), stream))
        batch.step()
        with mock.patch.object(reference, "repeat_heads", side_effect=reference.repeat_heads) as repeat:
            before = standin.counts()
            for _ in range(5):
                batch.step()
            after = standin.counts()
        assert repeat.called and all(call.args[0].shape[2] == call.args[1] for call in repeat.call_args_list)
        assert after["d2h"].calls - before["d2h"].calls == 5
        assert after["d2h"].bytes - before["d2h"].bytes == 5 * 2 * (4 + 2 * 2) * 8
        casts.append(after["k:cast:float32"].calls - before["k:cast:float32"].calls)
    # The served model has no float32 matrix to narrow, and widens only the rows that it looks up.
    assert standin.counts()["k:embedding:bfloat16"].calls == standin.counts()["k:embedding:float32"].calls
    assert casts[1] == casts[0] > 0


@pytest.mark.parametrize(
    "device, name",
    [
        devices.param("standin-cuda", "llama"),
        devices.param("standin", "llama", marks=[EXHAUSTIVE]),
        devices.param("standin", "gpt2", marks=[EXHAUSTIVE]),
    ],
)
def test_a_token_costs_one_download_and_no_cast_of_a_weight(device, name):
    run_on(device, count_decoding, 1, name, variables={"STANDIN_KERNELS": "1"})
