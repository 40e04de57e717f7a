"""A config is checked once, each user of it has a copy, and mypy knows its keys."""

import copy
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from ppfleetx.cli.main import main
from ppfleetx.config import AttrDict, Config, dump, resolve
from ppfleetx.config.resolving import Resolver
from ppfleetx.errors import ConfigError
from tests.support.runs import read_metrics, tiny_config, tiny_settings, train, write_config

WRITTEN = {
    "Global": {"local_batch_size": 4},
    "Engine": {"callbacks": [{"name": "mine.py:Note", "sizes": [1]}]},
    "Optimizer": {"lr": {"name": "LinearDecayWithWarmup", "learning_rate": 0.1, "warmup": 1}},
    "Mine": {"depth": 2},
}


@pytest.fixture
def resolutions(monkeypatch):
    calls, original = [], Resolver.resolve
    monkeypatch.setattr(Resolver, "resolve", lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_training_resolves_its_config_once(tmp_path, resolutions):
    file = write_config(tmp_path / "c.yaml", tiny_settings(tmp_path / "run", Engine__max_steps=1))
    assert main(["train", "-c", file]) == 0
    assert len(read_metrics(tmp_path / "run")) == 1
    assert len(resolutions) == 1


def test_an_unchanged_config_is_only_copied(resolutions):
    array = np.arange(3)
    first = resolve({**WRITTEN, "Table": {"rows": array}})
    second = resolve(first)
    third = resolve(second)
    first.Engine.callbacks[0].sizes.append(2)
    second.Mine.depth = 3
    assert (third.Engine.callbacks[0].sizes, third.Mine.depth) == ([1], 2)
    assert resolve(third).Table.rows is array
    assert len(resolutions) == 1
    assert resolve(third, world_size=2).Global.global_batch_size == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.Engine.update(max_stpes=1), "max_stpes"),
        (lambda config: config.Engine.update(logging_freq=True), "logging_freq"),
        (lambda config: config.Profiler.scheduler.reverse(), "scheduler"),
        (lambda config: config.Profiler.scheduler.append(9), "scheduler"),
        (lambda config: config.Engine.callbacks[0].pop("name"), "name is missing"),
        (lambda config: config.Optimizer.lr.clear() or config.Optimizer.lr.update(warmup=1), "needs a schedule"),
    ],
)
def test_a_changed_config_is_checked_anew(change, message):
    config = resolve(resolve(WRITTEN))
    change(config)
    with pytest.raises(ConfigError, match=message):
        resolve(config)


def test_a_change_to_an_equal_value_counts():
    config = resolve(WRITTEN)
    config.Optimizer.lr.warmup = 1.0  # The whole run, where 1 is one update.
    assert type(resolve(config).Optimizer.lr.warmup) is float
    config = resolve(WRITTEN)
    config.Global.micro_batch_size = config.Global.micro_batch_size
    config = resolve(config)
    config.Global.local_batch_size = 8
    assert resolve(config).Global.micro_batch_size == 4


def test_other_ranks_from_the_launcher_and_one_process_are_derived_anew(monkeypatch):
    config = resolve({**WRITTEN, "Distributed": {"sequence_parallel": True}})
    assert not resolve(config, one_process=True).Distributed.sequence_parallel
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    assert resolve(config).Distributed.dp_degree == 2


def test_a_schedule_ends_with_a_run_that_its_epochs_cut_short(tmp_path):
    def rates(name, **lr):
        schedule = {"name": "CosineAnnealingWithWarmupDecay", "max_lr": 0.1, **lr}
        settings = {"Engine.max_steps": 1000, "Engine.num_train_epochs": 1, "Optimizer.lr": schedule}
        return train(tiny_config(tmp_path / name, **settings)).column("lr")

    derived = rates("derived")
    assert derived == rates("written", decay_steps=len(derived))


def test_what_a_module_changes_stays_in_its_copy_and_is_derived_anew():
    from ppfleetx.core import BasicModule
    from ppfleetx.models import build_module

    class Doubling(BasicModule):
        def process_configs(self, configs):
            configs.Global.local_batch_size *= 2
            return configs

    config = resolve({"Global": {"device": "cpu", "local_batch_size": 4}, "Model": {"module": Doubling}})
    assert resolve(build_module(config).configs).Global.global_batch_size == 8
    assert resolve(config).Global.global_batch_size == config.Global.local_batch_size == 4


def test_a_config_is_still_a_dictionary():
    config = resolve(resolve(WRITTEN))
    assert isinstance(config, Config) and isinstance(config, AttrDict) and type(config.Engine) is AttrDict
    assert json.loads(json.dumps(config)) == config and "_checked" not in yaml.safe_load(dump(config))
    for other in (copy.copy(config), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert type(other) is Config and other == config and dump(other) == dump(config)


@pytest.mark.exhaustive
def test_mypy_knows_the_keys(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    lines = [
        "from ppfleetx.config import resolve",
        "config = resolve(None)",
        "count: int = config.Global.micro_batch_size * config.Distributed.dp_degree * config.Engine.accumulate_steps",
        "folder: str = config.Engine.save_load.output_dir",
        "keys = dict(**config['Generation'], **config['Mine'], layers=config.Model.num_layers)",
        "config.Engine.max_stpes  # wrong",
        "config.Engnie  # wrong",
        "config.Distributed.sharding.stage = 2  # wrong",
        "config.Global.seed = 'one'  # wrong",
        "config.Engine.time_limit + 1  # wrong",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    monkeypatch.chdir(Path(__file__).parents[2])
    output = api.run([str(tmp_path / "script.py"), "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}"])[0]
    found = {int(number) for number in re.findall(r"script\.py:(\d+): error", output)}
    assert found == {number for number, line in enumerate(lines, 1) if "wrong" in line}, output
