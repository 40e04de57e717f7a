"""Muon, z-loss, and decay and rates by name: against float64 formulas in one process, and then in each layout."""

from fnmatch import fnmatchcase

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from ppfleetx.core import BasicModule
from ppfleetx.data import build_dataloader
from ppfleetx.models import build_module
from ppfleetx.optims import build_optimizer, muon
from tests.support import regression
from tests.support.layouts import layout_keys, ranks_of
from tests.support.on_device import grid, run_on
from tests.support.runs import FIXTURES, tiny_config, train

RATE, DECAY, Z, STEPS = 0.01, 0.2, 1e-3, 3
GROUPS = [
    {"match": ["embeddings.*", "layers.1.*"], "lr_scale": 2},
    {"match": "*.mlp.*", "weight_decay": 0},
    {"match": "norm.weight", "weight_decay": 3},
]
MUON = {"name": "Muon", "lr": RATE, "weight_decay": DECAY, "epsilon": 1e-4, "groups": GROUPS}
MUON |= {"grad_clip": {"clip_norm": 0.5}}


def configured(folder, steps=STEPS, **keys):
    keys = {"Optimizer": MUON, "Engine.max_steps": steps, "Global.micro_batch_size": 2, "Model.z_loss_coef": Z, **keys}
    return tiny_config(folder, FIXTURES / "llama", **keys)


def orthogonal(matrix):
    """What the iterations do to each singular value."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    config = configured(tmp_path_factory.mktemp("plain"))
    module = build_module(config)
    weights, spec = module.model.state_dict() and dict(module.model.named_parameters()), module.model.spec
    loader = build_dataloader(config.Data, "Train")
    tokens, positions, labels, mask = map(paddle.to_tensor, loader.collate_fn([loader.dataset[i] for i in range(8)]))
    queries, keys = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
    first, second, losses = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), []
    for step in range(1, STEPS + 1):
        module.clear_gradients(False)
        logits = module.model(tokens, positions)
        each = F.cross_entropy(logits, labels, reduction="none").squeeze(-1) + Z * logits.logsumexp(-1) ** 2
        (loss := (each * mask).sum() / mask.sum()).backward()
        losses.append(float(loss))
        gradients = {name: weight.grad.numpy().astype("float64") for name, weight in weights.items()}
        clip = min(1, 0.5 / np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values())))
        for name, weight in weights.items():
            gradient = clip * gradients[name]
            if name.startswith("layers.") and weight.ndim == 2:
                first[name] = 0.95 * first[name] + gradient
                cuts = [queries, queries + keys] if "qkv" in name else 2 if "mlp.up" in name else 1
                change = np.hstack([orthogonal(part) for part in np.hsplit(gradient + 0.95 * first[name], cuts)])
            else:
                first[name], second[name] = (
                    0.9 * first[name] + 0.1 * gradient,
                    0.999 * second[name] + 0.001 * gradient**2,
                )
                change = first[name] / (1 - 0.9**step) / (np.sqrt(second[name] / (1 - 0.999**step)) + 1e-4)
            rate = RATE * (2 if name.startswith(("embeddings.", "layers.1.")) else 1)
            decay = 3 if name == "norm.weight" else 0 if fnmatchcase(name, "*.mlp.*") or weight.ndim < 2 else DECAY
            weight.set_value((weight.numpy() * (1 - rate * decay) - rate * change).astype("float32"))
    return losses, {name: weight.numpy() for name, weight in weights.items()}


def in_layouts(folder, layouts):
    """Each run changes its layout after the first update."""
    results = {}
    for before, layout in zip([layouts[-1], *layouts], layouts, strict=False):
        runs = [
            train(configured(folder / layout, *case, **layout_keys(one))) for one, case in ((before, [1]), (layout, []))
        ]
        results[layout] = [loss for run in runs for loss in run.column("loss")], runs[-1].weights
    return results


def check(results, expected):
    for layout, (losses, weights) in results.items():
        np.testing.assert_allclose(losses, expected[0], 1e-5, err_msg=layout)
        for name, values in expected[1].items():
            np.testing.assert_allclose(weights[name], values, atol=1e-5, err_msg=f"{layout} {name}")


def test_one_process_follows_the_formulas(expected, tmp_path):
    check(in_layouts(tmp_path, ["one"]), expected)


TWO, MORE = "stage3 mp2 stage1", "dp2 stage2+offload pp2 mp2+sequence"


@grid("layouts", [TWO, MORE, "mp2+stage3 dp2+stage2 pp2+stage1"], {"cpu": [TWO]})
def test_every_layout_follows_them(device, layouts, expected, tmp_path):
    check(run_on(device, in_layouts, ranks_of(layouts.split()[0]), tmp_path, layouts.split())[0], expected)


def test_muon_stepped_by_hand_orthogonalises_and_keeps_its_state():
    def built():
        with paddle.utils.unique_name.guard():  # As in a new process.
            layer = paddle.nn.Linear(4, 6, paddle.nn.initializer.Constant(0), bias_attr=False)
        return layer.weight, build_optimizer({"name": "Muon", "lr": 1.0, "weight_decay": 0, "nesterov": False}, layer)

    gradients, state = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("float32"), None
    for gradient, momentum in zip(gradients, [gradients[0], 0.95 * gradients[0] + gradients[1]], strict=True):
        weight, optimizer = built()
        if state:
            optimizer.set_state_dict(state)
        (weight * paddle.to_tensor(gradient)).sum().backward()
        with paddle.utils.unique_name.guard():
            optimizer.step()
        np.testing.assert_allclose(weight.numpy(), -orthogonal(momentum), atol=1e-5)
        state = optimizer.state_dict()


@pytest.mark.parametrize("name, kept", [("SGD", 0.9), ("Momentum", 0.9), ("AdamW", 0.9), ("Adam", 0.8)])
def test_groups_reach_every_built_in_optimizer(name, kept):
    model = paddle.nn.Linear(2, 2, *[paddle.nn.initializer.Constant(1)] * 2)
    groups = [{"match": "*", "lr_scale": 2}, {"match": "bias", "weight_decay": 0}]
    optimizer = build_optimizer({"name": name, "lr": 0.1, "weight_decay": 0.5, "groups": groups}, model)
    (0 * model(paddle.ones([2])).sum()).backward()
    optimizer.step()
    np.testing.assert_allclose(model.weight.numpy(), kept, 1e-5)
    np.testing.assert_array_equal(model.bias.numpy(), 1)


def test_groups_reach_weights_beside_the_model_and_muon_says_when_it_has_no_matrix(notices):
    class Beside(BasicModule):
        def get_model(self):
            return paddle.nn.LayerNorm(2)

    module = Beside({})
    module.scale = module.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))
    groups = [{"match": "*", "weight_decay": 0.5}, {"match": "module:scale", "lr_scale": 2}]
    optimizer = build_optimizer({"name": "Muon", "lr": 0.1, "groups": groups}, module)
    (0 * module.scale * module.model.weight).sum().backward()
    optimizer.step()
    np.testing.assert_allclose([module.scale.item(), module.model.weight[0].item()], [0.9, 0.95], 1e-6)
    assert len(notices) == 1 and "no hidden linear layer" in notices[0]


class TakingTurns(BasicModule):
    def get_model(self):
        return paddle.nn.LayerDict({"one": regression.linear(), "other": regression.linear()})

    def configure_optimizers(self):
        return {name: build_optimizer({"name": "Muon", "lr": 0.1}, layer) for name, layer in self.model.items()}

    def training_step(self, batch, optimizer):
        return F.mse_loss(self.model[optimizer](batch[0]), batch[1])


def test_muon_rests_during_another_optimizers_turn(tmp_path, monkeypatch):
    calls, plain = [], muon.orthogonalised
    monkeypatch.setattr(muon, "orthogonalised", lambda *arguments: calls.append(1) or plain(*arguments))
    settings = regression.settings(tmp_path, max_steps=3)
    del settings["Optimizer"]
    engine, _ = regression.fit(settings, regression.loader(regression.Points(12)), TakingTurns({}))
    np.testing.assert_array_equal(*engine.learner.whole_weights().values())
    assert len(calls) == 2 * 3
