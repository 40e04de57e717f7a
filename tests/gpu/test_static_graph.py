"""A user's module that promises a static graph, or takes half weights, against plain Paddle and the general way."""

import numpy as np
import paddle
import pytest

from ppfleetx.core import Callback, EagerEngine, Learner, Loss
from ppfleetx.core.loops import local_batch
from ppfleetx.distributed import executor
from ppfleetx.errors import ModuleError
from ppfleetx.models import build_module
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from tests.gpu import test_sharded_modules as modules
from tests.support.layouts import delayed, layout_keys
from tests.support.on_device import every_device, grid, on_device, run_on
from tests.support.runs import tiny_config, train


class Static(modules.Regression):
    static_graph = True


class Changing(modules.Unused):
    """All ranks change their path together, within an update and between two."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        order = [0, 1] if self.calls < 4 else [2, 1, 0] if self.calls < 6 else [1]
        for number in order:
            x = self.layers[number](x).tanh()
        return x


class ChangingInOneProcess(Changing):
    def forward(self, x):
        self.samples = getattr(self, "samples", -1) + 1
        self.calls = self.samples // modules.SAMPLES * 2 + self.samples % 2  # Each rank takes two in a row.
        return super().forward(x)


class DivergesLater(modules.Unused):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.layers[2 if self.calls > 2 and paddle.distributed.get_rank() == 1 else 1](self.layers[0](x))


SAME_PATH = [kind for kind in modules.MODELS if kind not in (modules.Routed, modules.UsedOnce)]


def fit_static(folder, stage):
    weights = [
        modules.fit(folder / kind.__name__, Static(kind), stage).learner.whole_weights()
        for kind in [*SAME_PATH, Changing]
    ]
    messages = []
    for kind in (modules.Routed, modules.Swapped, DivergesLater):
        with pytest.raises(ModuleError) as raised:
            modules.fit(folder / kind.__name__, Static(kind), stage)
        messages.append(str(raised.value))
    return weights, messages


@grid("stage", [1, 2, 3], {"cpu": [3]})
def test_a_static_module_trains_as_in_plain_paddle_and_differing_ranks_get_an_error(device, stage, tmp_path):
    ranks = run_on(device, fit_static, 3, tmp_path, stage, timeout=270, variables=delayed(500))
    for kind, weights in zip([*SAME_PATH, ChangingInOneProcess], ranks[0][0], strict=True):
        expected = modules.plain_paddle(modules.Regression(kind))
        for name, weight in weights.items():
            np.testing.assert_allclose(weight, expected[name], atol=2e-5, err_msg=f"{kind.__name__} {name}")
    assert all("Static.static_graph needs every rank" in message for _, messages in ranks for message in messages)


def test_a_subclass_of_a_built_in_module_makes_its_own_promises():
    class Inherits(CausalLMModule):
        pass

    class Promises(Inherits):
        static_graph = True

    class Further(Promises):
        pass

    found = [(kind.static_graph, kind.half_weights) for kind in (CausalLMModule, Inherits, Promises, Further)]
    assert found == [(True, True), (False, False), (True, False), (True, False)]


HALF = {"Engine__mix_precision": {"enable": True, "dtype": "bfloat16"}, "Global__micro_batch_size": 2}


class Averages(Callback):
    """Keeps references of its own to the weights, and reads them right after an update."""

    def on_start(self, engine, task):
        self.weights = engine.module.parameters()

    def on_step_end(self, engine, step):
        self.seen = [weight.astype("float32").numpy() for weight in self.weights]


class Writes(Callback):
    def on_step_end(self, engine, step):
        model = engine.module.model
        if step.step == 1:
            model.layers[0].mlp.up.weight.set_value(np.full(model.layers[0].mlp.up.weight.shape, 0.01234567, "float32"))
            with paddle.no_grad():
                model.layers[1].mlp.up.weight.zero_()
            self.after = engine.learner.whole_weights()


def half_runs(folder, layouts):
    found = {}
    for layout in layouts:

        def config(name, steps, layout=layout):
            return tiny_config(
                folder / layout / name, optimizer="adamw", Engine__max_steps=steps, **HALF, **layout_keys(layout)
            )

        found[layout] = {"unbroken": train(config("unbroken", 4))}
        train(config("broken", 2))
        found[layout]["resumed"] = train(config("broken", 4))
        if layout in ("stage1", "stage2"):
            averages, writes = Averages(), Writes()
            found[layout] |= {
                "written": train(config("written", 2), [writes, averages]),
                "after": writes.after,
                "seen": averages.seen,
            }
            engine = EagerEngine(config("other", 1), build_module(config("other", 1)))
            found[layout]["overlaps"] = all(
                map(executor._is_only_in_layers, engine.learner.executor._sharded[0].entries)
            )
    return found


def as_bfloat16(array):
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@grid("layouts", ["stage2", "dp2 stage1 stage3 mp2 pp2"], {"standin": ["stage2"]})
def test_half_weights_keep_float32_masters_through_a_resume_and_a_scripts_writes(device, layouts, tmp_path):
    plain = train(tiny_config(tmp_path / "plain", optimizer="adamw", Engine__max_steps=4))
    for layout, found in run_on(device, half_runs, 2, tmp_path, layouts.split(), timeout=400, variables=delayed(1000))[
        1
    ].items():
        assert found["unbroken"].column("loss") == pytest.approx(plain.column("loss"), rel=2e-2), layout
        assert found["resumed"].column("loss") == found["unbroken"].column("loss")[2:], layout
        for name, weight in found["unbroken"].weights.items():
            assert weight.dtype == np.float32 and (weight != as_bfloat16(weight)).any(), name
            np.testing.assert_array_equal(found["resumed"].weights[name], weight, err_msg=f"{layout} {name}")
        if "written" in found:
            assert found["overlaps"]
            assert (found["after"]["layers.0.mlp.up.weight"] == np.float32(0.01234567)).all()
            assert not found["after"]["layers.1.mlp.up.weight"].any()
            for seen, master in zip(found["seen"], found["written"].weights.values(), strict=True):
                np.testing.assert_array_equal(seen, as_bfloat16(master) if master.ndim == 2 else master)


@every_device("cpu", "standin")
@on_device
def test_a_frozen_weight_is_half_and_is_handed_out_with_all_its_bits(device, tmp_path):
    exact = Learner(build_module(tiny_config(tmp_path)), tiny_config(tmp_path)).whole_weights()
    config = tiny_config(tmp_path, **HALF)
    module = build_module(config)
    frozen = Learner(module, config)
    assert {weight.dtype for weight in module.parameters() if weight.ndim == 2} == {paddle.bfloat16}
    saved = {name: tensor.numpy() for name, tensor in module.model.state_dict().items()}
    handed = frozen.whole_weights()
    trained = EagerEngine(config, module).learner.whole_weights()
    for name, weight in exact.items():
        assert weight.ndim == 1 or (weight != as_bfloat16(weight)).any()
        for found in (saved, handed, trained):
            np.testing.assert_array_equal(found[name], weight, err_msg=name)


def gradient_of_a_frequent_token(folder):
    config = tiny_config(folder, **HALF)
    module = build_module(config)
    learner, table = EagerEngine(config, module).learner, module.model.embeddings.tokens
    batch = local_batch([paddle.zeros([1, 1000], "int64")] * 3, config, 0)
    learner.backward(batch, lambda ids: Loss(table(ids)[..., 0].sum(), 1))
    return learner.step().grad_norm


@every_device("cpu", "standin")
@on_device
def test_gradients_of_half_weights_are_summed_in_float32(device, tmp_path):
    """In bfloat16, a sum of equal terms stops growing at 256 of them."""
    assert gradient_of_a_frequent_token(tmp_path) == pytest.approx(1000, rel=1e-4)
