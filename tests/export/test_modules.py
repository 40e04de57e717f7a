"""Exports of users' own modules, and what stands in the way of a wrong one."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

from ppfleetx.core import BasicModule, EagerEngine, InferenceEngine
from ppfleetx.errors import ConfigError, ModuleError, RunError

try:
    from paddle.jit.dy2static import parameter_recorder
except ImportError:  # Paddle 3.2
    from paddle.jit.pir_dy2static import parameter_recorder


class Custom(BasicModule):
    def __init__(self, body, spec=None):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1D(3), nn.Dropout(0.5))
        self.loss_fn = nn.MSELoss()
        self.body, self.spec = body, spec

    def forward(self, x):
        return self.body(self.model(x))

    def input_spec(self):
        return [InputSpec([None, 4], "float32", "x")] if self.spec is None else self.spec


def plain(y):
    return y


def branching(y):
    if y.sum() > 0:  # noqa: SIM108
        signed = y
    else:
        signed = -y
    return {"signed": signed, "best": [y.argmax(-1), None]}


def differs_when_static(y):
    return y if paddle.in_dynamic_mode() else y + 0.01


def through_numpy(y):
    return paddle.to_tensor(np.sort(y.numpy()))


def not_a_number(y):
    return y * float("nan")


def without_onnx_operator(y):
    return paddle.lgamma(y * y + 1)


def engine_for(folder, module, **export):
    config = {
        "Global": {"device": "cpu"},
        "Engine": {"save_load": {"output_dir": str(folder)}},
        "Optimizer": {"name": "SGD", "lr": {"learning_rate": 0.1}},
        "Export": export,
    }
    return EagerEngine(config, module)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:When training, we now always track")
def test_a_trained_module_predicts_as_in_evaluation_and_trains_on(tmp_path):
    module, random = Custom(plain), np.random.default_rng(0)
    engine, forwards = engine_for(tmp_path, module), [layer.forward for layer in module.sublayers()]
    batches = [[paddle.to_tensor(random.random((8, width), np.float32)) for width in (4, 3)] for _ in range(3)]
    engine.fit(1, batches)
    x = random.random((7, 4))
    for epochs in (2, 3):  # The second export must not be answered by the first one's predictor.
        engine.export()
        assert all(layer.training for layer in module.sublayers(include_self=True))
        assert forwards == [layer.forward for layer in module.sublayers()]
        module.eval()
        np.testing.assert_allclose(engine.inference([x])["output"], module(paddle.to_tensor(x, "float32")), atol=1e-5)
        module.train()
        engine.fit(epochs, batches)


def test_branches_on_tensors_and_nested_outputs_survive(tmp_path):
    module = Custom(branching)
    inference = InferenceEngine(engine_for(tmp_path, module).export())
    assert inference.output_names() == ["signed", "best_0"]
    module.eval()
    for sign in (1, -1):
        x = np.full((1, 4), sign, np.float32)
        outputs, expected = inference.predict({"x": x}), module(paddle.to_tensor(x))
        np.testing.assert_allclose(outputs["signed"], expected["signed"], atol=1e-5)
        assert outputs["best_0"].tolist() == expected["best"][0].tolist()


@pytest.mark.parametrize(
    ("body", "onnx", "kind", "message"),
    [
        (differs_when_static, False, RunError, "differs from the model by 0.01"),
        (through_numpy, False, ModuleError, "static program"),
        (not_a_number, False, RunError, "NaN"),
        (without_onnx_operator, True, RunError, "paddle2onnx cannot convert.*unsupported operators"),
    ],
)
def test_a_failed_export_leaves_the_earlier_one(tmp_path, body, onnx, kind, message):
    if onnx:
        pytest.importorskip("paddle2onnx")
    folder = engine_for(tmp_path, Custom(plain)).export()
    before = contents(folder)
    module = Custom(body)
    with pytest.raises(kind, match=message):
        engine_for(tmp_path, module, onnx=onnx).export()
    assert contents(folder) == before
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]
    assert paddle.in_dynamic_mode()
    assert all(isinstance(weight, paddle.Tensor) for weight in module.parameters())
    assert not parameter_recorder._global_parameter_recorder.params_dict


def test_a_new_export_keeps_the_users_files_even_after_a_crash(tmp_path):
    folder = engine_for(tmp_path, Custom(plain)).export()
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    # What a kill between the two renames leaves.
    folder.rename(tmp_path / ".export.old")
    (tmp_path / ".export.partial").mkdir()
    (tmp_path / ".export.partial/half").touch()

    after = contents(engine_for(tmp_path, Custom(plain)).export())
    assert (set(after), after["notes.txt"]) == (set(before), b"mine")
    assert after["model.pdiparams"] != before["model.pdiparams"]
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]


@pytest.mark.parametrize("name", ["model.json", "export.json"])
def test_a_folder_that_is_not_an_export_is_not_replaced(tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("{}")
    with pytest.raises(ConfigError, match=r"Export\.output_dir"):
        engine_for(tmp_path, Custom(plain), output_dir=str(tmp_path / "mine")).export()
    assert contents(tmp_path / "mine") == {name: b"{}"}


@pytest.mark.parametrize(
    ("spec", "message"), [([], "needs an input_spec"), ([InputSpec([None, 5])], "fails on inputs")]
)
def test_a_missing_or_wrong_input_spec_is_named(tmp_path, spec, message):
    with pytest.raises(ModuleError, match=message):
        engine_for(tmp_path, Custom(plain, spec)).export()


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.before, self.lstm, self.after = nn.Linear(1, 4), nn.LSTM(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        lengths = (x[:, 0] > 9).astype("int64") + 2
        return self.after(self.lstm(self.before(x.unsqueeze(2)), sequence_length=lengths)[0])


def magnifying():
    """Each layer multiplies a small difference in its input."""
    wide = nn.initializer.Normal(std=1.0)
    blocks = (part for _ in range(10) for part in (nn.Linear(64, 64, wide), nn.Tanh()))
    return nn.Sequential(nn.Linear(4, 64), *blocks)


def tanh_gelu():
    return nn.Sequential(nn.Linear(4, 64, nn.initializer.Uniform(-1.5, -0.5)), nn.GELU(approximate=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Recurrent, r"before model.lstm \(LSTM\)\. paddle2onnx leaves out .* sequence_length"),
        (tanh_gelu, r"before model.1 \(GELU\)\. paddle2onnx turns gelu"),
        (magnifying, "magnifies rounding"),
    ],
)
def test_a_wrong_onnx_model_is_given_its_true_cause(tmp_path, model, message):
    pytest.importorskip("paddle2onnx")
    paddle.seed(0)
    module = Custom(plain)
    module.model = model()
    with pytest.raises(RunError, match=message):
        engine_for(tmp_path, module, onnx=True).export()


class Settings:
    def __init__(self):
        self.gain = 2.0

    def __getattribute__(self, key):
        return super().__getattribute__(key)

    def get(self, key):
        return self.__getattribute__(key)


class Configured(Custom):
    def forward(self, x):
        return self.model(x) * self.settings.get("gain")


def test_a_config_with_its_own_getattribute_is_exported(tmp_path):
    module = Configured(plain)
    module.settings = Settings()
    exported = InferenceEngine(str(engine_for(tmp_path, module).export()))
    module.eval()
    x = np.ones((2, 4), "float32")
    np.testing.assert_allclose(exported.predict([x])["output"], 2 * module.model(paddle.to_tensor(x)), atol=1e-5)
