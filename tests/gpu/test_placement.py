"""A module, an optimizer and random streams that were made on another device than the engine's."""

import os
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, EagerEngine
from ppfleetx.distributed import rng, startup, topology
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import ArraySource
from ppfleetx.errors import ConfigError
from tests.support import devices
from tests.support.on_device import grid, params
from tests.support.ranks import run_ranks

ACCELERATORS = [case for case in params(["standin"]) if case.values[0] != "cpu"]
RATE, MOMENTUM = 0.05, 0.9
X, Y, UP, DOWN = (np.random.default_rng(seed).normal(size=(4, 4)).astype("float32") / 2 for seed in range(4))
LAYOUTS = {
    "dp": {},
    "mp": {"mp_degree": 2},
    "pp": {"pp_degree": 2},
    **{f"stage{stage}": {"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)},
}


def odd_buffers(rank):
    return {
        "phases": np.array([1 + 2j, rank - 1j], "complex64"),
        "mask": np.array([True, rank > 0, False]),
        "small": np.array([rank, 300], "int16"),
        "count": np.array(7 + rank),
        "strided": (np.arange(6, dtype="float32").reshape(2, 3) + rank).T,
    }


class Block(nn.Layer):
    def __init__(self, rank):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4, bias_attr=False), nn.Linear(4, 4, bias_attr=False)
        self.up.weight.set_value(UP + rank)
        self.down.weight.set_value(DOWN + rank)
        self.register_buffer("passing", paddle.full([4], 2.0), persistable=False)
        self.attribute = paddle.full([4], 0.25)
        self.nested = {"list": [paddle.full([4], 2.0)]}
        for name, values in odd_buffers(rank).items():
            self.register_buffer(name, paddle.to_tensor(values.T).t() if values.ndim > 1 else paddle.to_tensor(values))
        assert not self.strided.is_contiguous()

    def forward(self, x):
        return self.down(self.up(x)) * self.passing * self.attribute * self.nested["list"][0]


class Module(BasicModule):
    def __init__(self, rank=0):
        super().__init__()
        self.model = nn.Sequential(Block(rank), Block(rank))
        self.loss_fn = nn.MSELoss()

    def parallel_plan(self):
        return Plan(column=["*.up"], row=["*.down"], stages=["0", "1"])


def expected(steps):
    """The four weights after steps of SGD with momentum, by hand."""
    weights, velocities = [UP, DOWN, UP, DOWN], [0] * 4
    for _ in range(steps):
        inputs = [X]
        for weight in weights:
            inputs.append(inputs[-1] @ weight)
        gradient = 2 * (inputs.pop() - Y) / Y.size
        for index in reversed(range(4)):
            velocities[index] = MOMENTUM * velocities[index] + inputs[index].T @ gradient
            gradient = gradient @ weights[index].T
        weights = [weight - RATE * velocity for weight, velocity in zip(weights, velocities, strict=True)]
    return weights


def momentum(module, *loose):
    return paddle.optimizer.Momentum(RATE, MOMENTUM, parameters=[*module.parameters(), *loose])


def build(module, optimizer, name, folder, layout=None):
    config = {
        "Global": {"device": name, "global_batch_size": 4, "micro_batch_size": 1},
        "Engine": {"max_steps": 2, "num_train_epochs": 2, "save_load": {"output_dir": str(folder)}},
        "Distributed": layout or {},
    }
    return EagerEngine(config, module, optimizer)


def fit(engine):
    """Two steps."""
    data = topology.current().data
    engine.fit(train_data_loader=[(X[data.rank :: data.size], Y[data.rank :: data.size])])
    return engine


def check(engine, steps):
    whole = engine.learner.whole_weights()
    names = [f"{block}.{layer}.weight" for block in "01" for layer in ("up", "down")]
    np.testing.assert_allclose([whole[name] for name in names], expected(steps), atol=1e-5)
    tensors = [held.tensor for held in engine.learner.executor.weights()]
    tensors += [tensor for slot in engine.learner.optimizer._accumulators.values() for tensor in slot.values()]
    for block in engine.module.model:
        tensors += [block.passing, block.attribute, block.nested["list"][0]]
        for name, values in odd_buffers(0).items():
            if (buffer := getattr(block, name))._is_initialized():  # Another pipeline stage's is not.
                np.testing.assert_array_equal(buffer.numpy(), values, strict=True)
    assert {str(tensor.place) for tensor in tensors} == {str(paddle.empty([1]).place)}


def train_on_the_second_device(name, built_on, folder):
    paddle.set_device(built_on)
    module, loose = Module(), paddle.create_parameter([2], "float32")
    optimizer = momentum(module, loose)
    module.loss_fn(module(paddle.to_tensor(X)), paddle.to_tensor(Y)).backward()
    optimizer.step()
    check(fit(build(module, optimizer, f"{name}:1", folder)), steps=3)
    assert str(loose.place) == f"Place({name}:1)"


@pytest.mark.parametrize("built_on", ["host", "first device"])
@pytest.mark.parametrize("device", ACCELERATORS)
def test_a_module_and_its_used_optimizer_move_to_the_numbered_device(device, built_on, tmp_path):
    devices.require(device, 2)
    name = devices.paddle_name(device)
    run_ranks(
        train_on_the_second_device, 1, name, "cpu" if built_on == "host" else f"{name}:0", tmp_path, device=device
    )


def train_what_was_built_elsewhere(name, built_on, layout, folder):
    def broadcast_as_nccl(tensor, *args, broadcast=dist.broadcast, **options):
        assert tensor.place._equals(paddle.empty([1]).place)
        assert tensor.is_contiguous()
        assert not tensor.is_complex()
        assert tensor.dtype != paddle.int16
        return broadcast(tensor, *args, **options)

    paddle.set_device(built_on)
    module = Module(dist.get_rank())
    with mock.patch.object(dist, "broadcast", broadcast_as_nccl):
        check(fit(build(module, momentum(module), name, folder, LAYOUTS[layout])), steps=2)


CASES = [(layout, built_on) for layout in LAYOUTS for built_on in ("host", "first device")]


@grid("layout, built_on", CASES, {"standin": [("dp", "first device"), ("stage3", "host"), ("pp", "host")]})
def test_ranks_agree_on_buffers_of_any_type_stride_and_place(device, layout, built_on, tmp_path):
    name = devices.paddle_name(device)
    place = "cpu" if "cpu" in (name, built_on.replace("host", "cpu")) else f"{name}:0"
    run_ranks(train_what_was_built_elsewhere, 2, name, place, layout, tmp_path, device=device)


def test_pretrained_values_fill_a_strided_buffer_in_their_own_order(tmp_path):
    module, values = Module(), np.arange(6, dtype="float32").reshape(3, 2) * 10
    module.pretrained_weights = lambda: ArraySource({"0.strided": values})
    fit(build(module, momentum(module), "cpu", tmp_path))
    np.testing.assert_array_equal(module.model[0].strided, values)


def change_devices(names, folder):
    paddle.set_device(names[0])
    module, tracker = Module(), get_rng_state_tracker()
    optimizer, draws = momentum(module), {}
    tracker.add("the script's", 5)
    for number, name in enumerate(names):
        check(fit(build(module, optimizer, name, folder / str(number))), steps=2 * number + 2)
        with tracker.rng_state("the script's"):
            draws[name] = paddle.rand([3]).tolist()
        with rng.preserved_streams():
            paddle.seed(5)
            assert draws[name] == paddle.rand([3]).tolist()


@pytest.mark.parametrize("first", ["cpu", "accelerator"])
@pytest.mark.parametrize("device", ACCELERATORS)
def test_engines_on_the_cpu_and_the_accelerator_take_turns_in_one_process(device, first, tmp_path):
    names = ["cpu", devices.paddle_name(device)] * 2
    run_ranks(change_devices, 1, names[:3] if first == "cpu" else names[1:], tmp_path, device=device)


def build_both_and_then_fit(names, folder):
    modules = {name: Module() for name in names}
    engines = {name: build(module, momentum(module), name, folder / name) for name, module in modules.items()}
    for name, engine in engines.items():
        check(fit(engine), steps=2)
        assert paddle.get_device().startswith(name)


@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_engine_keeps_its_device_when_a_later_one_takes_another(device, tmp_path):
    run_ranks(build_both_and_then_fit, 1, ["cpu", devices.paddle_name(device)], tmp_path, device=device)


def draw_on_both(name):
    paddle.set_device("cpu")
    on_host = paddle.rand([2]).tolist()
    paddle.set_device(name)
    return on_host, paddle.rand([2]).tolist()


def draw_around_and_within_steps(name, folder):
    class Drawing(Module):
        def training_step(self, batch):
            within.append(draw_on_both(name))
            return super().training_step(batch)

    outside, within = [], []
    for seed in (1, 2):
        module = Drawing()
        paddle.seed(seed)
        unbroken = draw_on_both(name)
        paddle.seed(seed)
        fit(build(module, momentum(module), name, folder / str(seed)))
        outside.append((draw_on_both(name), unbroken))
    return outside, within


@pytest.mark.parametrize("device", ACCELERATORS)
def test_the_cpu_generator_is_seeded_and_restored_beside_the_devices(device, tmp_path):
    ((outside, within),) = run_ranks(
        draw_around_and_within_steps, 1, devices.paddle_name(device), tmp_path, device=device
    )
    assert all(after == unbroken for after, unbroken in outside)
    assert within[:8] == within[8:]
    assert len({tuple(on_host) for on_host, _ in within}) == 8


def join_on_two_devices(name):
    startup.start(resolve({"Global": {"device": name}}))
    with pytest.raises(ConfigError, match=f"asks for cpu, but these ranks have joined on {name}"):
        startup.start(resolve({"Global": {"device": "cpu"}}))
    return startup.start(resolve({"Global": {"device": name}})).world.gather(dist.get_rank())


@pytest.mark.parametrize("device", ACCELERATORS)
def test_several_ranks_cannot_change_their_kind_of_device(device):
    assert run_ranks(join_on_two_devices, 2, devices.paddle_name(device), device=device) == [[0, 1]] * 2


def join_by_master_addr(name, port):
    del os.environ["PADDLE_MASTER"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    return startup.start(resolve({"Global": {"device": name}})).world.gather(dist.get_rank())


@pytest.mark.parametrize("device", params(["cpu", "standin"]))
def test_ranks_join_where_a_batch_queue_sets_only_master_addr(device):
    name = devices.paddle_name(device)
    with reserved_port() as port:
        assert run_ranks(join_by_master_addr, 2, name, port, device=device) == [[0, 1]] * 2
