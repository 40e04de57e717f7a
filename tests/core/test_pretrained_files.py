"""`Model.pretrained` and `convert --to pdparams` for any module, against plain Paddle."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import save_file

from ppfleetx.cli.main import main
from ppfleetx.core import BasicModule, EagerEngine, Learner
from ppfleetx.errors import CheckpointError, ConfigError, UserError
from ppfleetx.models.hf.convert import convert_to_pdparams
from tests.models import helpers
from tests.support.ranks import run_ranks


class Net(nn.Layer):
    """It has a tied weight, running statistics, and buffers of other types and of no dimensions."""

    def __init__(self, pretrained=False):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("ids", paddle.to_tensor([2**40 + 1, 3]))
        self.register_buffer("flags", paddle.to_tensor([True, False]))
        self.register_buffer("gain", paddle.rand([]) + 1)

    def forward(self, x):
        return self.second(self.norm(self.first(x))) * self.gain


class Module(BasicModule):
    def get_model(self):
        return Net(pretrained=False)  # Neither this argument nor a mention of Model.pretrained takes the key over.

    def get_loss_fn(self):
        return nn.MSELoss()


class ReadsItself(Module):
    def get_model(self):
        self.asked = self.configs["Model"]["pretrained"]
        return Net()


ROWS = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")


def settings(output, pretrained=None, **layout):
    return {
        "Global": {"device": "cpu", "global_batch_size": 8},
        "Engine": {"max_steps": 2, "save_load": {"output_dir": str(output)}},
        "Model": {"pretrained": pretrained and str(pretrained)},
        "Optimizer": {"name": "SGD", "lr": 0.1},
        "Distributed": layout,
    }


def started_from(tmp_path, source, kind=Module):
    config = settings(tmp_path / "new", source)
    return EagerEngine(config, kind(config), mode="eval").learner.whole_weights()


def train(output, pretrained=None, layout=None):
    config = settings(output, pretrained, **(layout or {}))
    engine = EagerEngine(config, Module())
    first = engine.learner.whole_weights()
    engine.fit(train_data_loader=paddle.io.DataLoader(list(zip(*ROWS, strict=True)), batch_size=4))
    return first, engine.learner.whole_weights()


def arrays(net):
    return {name: tensor.numpy() for name, tensor in net.state_dict().items()}


def assert_same(found, expected):
    assert found.keys() | {"second.weight"} == expected.keys() | {"second.weight"}
    for name in found.keys() & expected.keys():
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


@pytest.mark.parametrize("suffix", ["pdparams", "safetensors"])
def test_a_file_gives_every_tensor(tmp_path, notices, suffix):
    net, file = Net(), tmp_path / f"model.{suffix}"
    paddle.save(net.state_dict(), str(file)) if suffix == "pdparams" else save_file(arrays(net), file)
    assert_same(started_from(tmp_path, file), arrays(net))
    assert notices == []


def test_a_loop_of_the_users_own_gets_them_too(tmp_path):
    paddle.save((net := Net()).state_dict(), str(file := tmp_path / "model.pdparams"))
    config = settings(tmp_path, file)
    assert_same(Learner(Module(config), config).whole_weights(), arrays(net))


def test_a_run_goes_out_to_plain_paddle_and_into_another_run(tmp_path):
    trained = train(tmp_path / "run")[1]
    file = tmp_path / "out/model.pdparams"
    assert main(["convert", str(tmp_path / "run"), str(file), "--to", "pdparams"]) == 0
    net = Net()
    assert net.set_state_dict(paddle.load(str(file))) == ([], [])
    assert_same(arrays(net), trained)
    for source in (tmp_path / "run", next((tmp_path / "run").glob("epoch_*")), file):
        assert_same(started_from(tmp_path, source), trained)
    with pytest.raises(UserError, match="exists"):
        convert_to_pdparams(str(tmp_path / "run"), file)
    convert_to_pdparams(str(tmp_path / "run"), tmp_path / "half.pdparams", "bfloat16")
    half = paddle.load(str(tmp_path / "half.pdparams"))["first.weight"]
    assert half.dtype == paddle.bfloat16
    np.testing.assert_allclose(half.cast("float32").numpy(), trained["first.weight"], rtol=2**-8)


@pytest.mark.exhaustive
def test_a_sharded_run_starts_from_a_file_and_loads_without_ppfleetx(tmp_path):
    paddle.save((net := Net()).state_dict(), str(file := tmp_path / "model.pdparams"))
    layout = {"sharding": {"sharding_degree": 2, "sharding_stage": 3}}
    first, trained = run_ranks(train, 2, tmp_path / "run", file, layout)[0]
    assert_same(first, arrays(net))
    convert_to_pdparams(str(tmp_path / "run"), out := tmp_path / "out.pdparams")
    program = (
        "import sys; sys.modules['ppfleetx'] = None; import numpy, paddle\n"
        "numpy.savez(sys.argv[2], **{name: one.numpy() for name, one in paddle.load(sys.argv[1]).items()})"
    )
    subprocess.run([sys.executable, "-c", program, out, tmp_path / "read.npz"], check=True, timeout=120)
    assert_same(dict(np.load(tmp_path / "read.npz")), trained)


def test_a_run_resumes_after_its_file_is_gone(tmp_path):
    paddle.save(Net().state_dict(), str(file := tmp_path / "model.pdparams"))
    trained = train(tmp_path / "run", file)[1]
    file.unlink()
    assert_same(train(tmp_path / "run", file)[1], trained)


def test_names_that_do_not_match_are_listed(tmp_path, notices):
    saved = arrays(Net())
    saved |= {f"extra{index}": saved.pop("first.bias") if index == 5 else saved["gain"] for index in range(6)}
    del saved["first.weight"]  # Its other name stands for it.
    paddle.save(saved, str(file := tmp_path / "model.pdparams"))
    np.testing.assert_array_equal(started_from(tmp_path, file)["first.weight"], saved["second.weight"])
    assert notices == [
        "The pretrained weights lack first.bias, which start from their initialisers.",
        "The model has no place for the pretrained extra0, extra1, extra2, extra3, extra4, extra5.",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {f"model.{name}": one for name, one in saved.items()}, "No name .* model.ids.* has ids"),
        (lambda saved: saved | {"first.bias": np.zeros(5, "float32")}, r"first.bias has shape \[5\]"),
        (lambda saved: saved | {"second.weight": saved["first.weight"] + 1}, "differ .* but are one weight"),
        (lambda saved: {"model": saved}, "no tensors at its top level"),
        (lambda saved: saved | {"kind": Net}, "only arrays are read"),
    ],
)
def test_a_file_of_another_model_is_refused(tmp_path, change, message):
    paddle.save(change(arrays(Net())), str(file := tmp_path / "model.pdparams"))
    with pytest.raises(CheckpointError, match=message):
        started_from(tmp_path, file)


def test_pytorchs_square_matrices_are_refused(tmp_path):
    save_file(arrays(Net()), file := tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match="transpose"):
        started_from(tmp_path, file)


@pytest.mark.parametrize("name", ["missing.pdparams", "missing"])
def test_a_missing_path_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=r"Model\.pretrained"):
        started_from(tmp_path, tmp_path / name)


def test_a_hub_name_is_refused_unless_the_module_may_pass_it_on(tmp_path, notices):
    class Plain(BasicModule):
        def get_model(self):
            return nn.Linear(2, 2)

    with pytest.raises(ConfigError, match="must be a run"):
        started_from(tmp_path, "some/name", Plain)
    started_from(tmp_path, "some/name")
    assert "is left to Module" in notices[0]


def test_a_module_that_reads_the_key_keeps_it(tmp_path):
    config = settings(tmp_path, "some/hub-name")
    engine = EagerEngine(config, ReadsItself(config), mode="eval")
    assert engine.module.asked == "some/hub-name" and not engine.learner.pretrained


def test_a_built_in_module_goes_out_and_in(tmp_path):
    convert_to_pdparams(str(helpers.folder("gpt2")), file := tmp_path / "model.pdparams")
    spec = helpers.module_for(helpers.recipe(tmp_path)).model.spec
    sizes = [
        "vocab_size",
        "hidden_size",
        "num_layers",
        "num_attention_heads",
        "ffn_hidden_size",
        "max_position_embeddings",
    ]
    config = helpers.recipe(tmp_path, pretrained=file, **{key: getattr(spec, key) for key in sizes})
    module, sample = helpers.module_for(config), helpers.sample("gpt2")
    assert module.model.state_dict().keys() == paddle.load(str(file)).keys()
    np.testing.assert_allclose(module(paddle.to_tensor(sample["inputs"])).numpy(), sample["logits"], atol=1e-4)
