"""A user's module is checked against the schema that it inherits or declares."""

import os
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType

import pytest

from ppfleetx.cli.launch.job import config_of_ranks
from ppfleetx.config import get_config, load_named, resolve
from ppfleetx.config.modules import MODULES, load_module
from ppfleetx.config.schema.section import Section
from ppfleetx.core import BasicModule
from ppfleetx.errors import ConfigError
from ppfleetx.models import CausalLMModule, GeneralClsModule
from ppfleetx.posttrain.rl import GRPOModule

SIZES = {"vocab_size": 8, "hidden_size": 8, "num_layers": 1, "num_attention_heads": 1}


class Plain(CausalLMModule):
    pass


def widths_of(model):
    return model.get("hidden_sizes")


class Reading(CausalLMModule):
    def own_settings(self):
        return self.configs.Model.num_layers2, widths_of(self.configs.Model), self.configs.Generation


class Classifier(GeneralClsModule):
    pass


class Policy(GRPOModule):
    pass


class Declaring(BasicModule):
    class config_schema(Section):
        depth: int = 3
        rate: float = 0.5


def named(module, **keys):
    return {"Model": {"module": f"{__name__}:{module.__name__}", **keys}}


def test_the_table_has_each_classs_own_schema():
    assert {name: load_module(name).config_schema for name in MODULES} == {n: m.schema for n, m in MODULES.items()}


@pytest.mark.parametrize(
    ("module", "keys", "message"),
    [
        (Plain, {"hiden_size": 8}, "Model.hiden_size is not a known key. Did you mean hidden_size?"),
        (Plain, {"hidden_sizes": [8]}, "Did you mean hidden_size?"),
        (Plain, {"hidden_size": "wide"}, "Model.hidden_size must be an integer"),
        (Plain, {"name": "Lama"}, "Did you mean Llama?"),
        (Classifier, {"model": {"deptth": 2}}, "Model.model.deptth is not a known key. Did you mean depth?"),
        (Policy, {}, "Model.reward is missing"),
        (Declaring, {"colour": 1}, "Model.colour is not a known key"),
        (Declaring, {"depth": "deep"}, "Model.depth must be an integer"),
    ],
)
def test_a_mistake_is_refused_in_a_config_and_in_a_script(module, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolve(named(module, **keys))
    with pytest.raises(ConfigError, match=re.escape(message)):
        module(resolve({"Model": keys}))


def test_a_subclass_keeps_keys_and_sections_that_it_does_not_declare(notices):
    own = {"num_layers2": 1, "hidden_sizes": [1], "smoothing": None, "name": "MyNet", "lora": {"colour": 2}}
    config = resolve(named(Reading, **own) | {"Mine": {"a": 1}, "Generation": {"top_k": 3}})
    assert ({key: config.Model[key] for key in own}, config.Mine, notices) == (own, {"a": 1}, [])
    policy = Policy(resolve(named(Policy, **SIZES, reward={"function": "a:b"}, bonus=2)))
    assert (policy.configs.Model.bonus, policy.settings.group_size) == (2, 8)


def test_a_parents_warnings_hold(notices):
    Plain(resolve({"Model": SIZES | {"fused_linear": True}, "Generation": {"top_k": 3}}))
    assert [notice.split()[0] for notice in notices] == ["Model.fused_linear", "Generation"]


def test_declared_keys_get_their_types_and_defaults(tmp_path):
    model = Declaring(resolve({"Model": {"rate": "1e-2", "use_recompute": True}})).configs.Model
    assert model == {"depth": 3, "rate": 0.01, "use_recompute": True}

    page = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text()
    (tmp_path / "smoothed.py").write_text(re.search(r"```python\n(# smoothed.py.*?)```", page, re.DOTALL)[1])
    (tmp_path / "c.yaml").write_text(f"Model:\n  module: {tmp_path}/smoothed.py:Smoothed\n")
    config = get_config(tmp_path / "c.yaml", ["Model.num_layers=2"])
    assert (config.Model.label_smoothing, config.Model.num_layers) == (0.1, 2)
    assert issubclass(load_named(config.Model.module, {}, ""), CausalLMModule)
    with pytest.raises(ConfigError, match=r"Model\.colour is not a known key"):
        get_config(tmp_path / "c.yaml", ["+Model.colour=2"])


def test_the_class_is_imported_last_and_leaves_the_ranks_environment_alone(tmp_path):
    (tmp_path / "changing.py").write_text(
        "import os\nos.environ['SET_BY_AN_IMPORT'] = '1'\nos.mkdir(__file__ + '.ran')\n"
    )
    (tmp_path / "c.yaml").write_text(f"Model:\n  module: {tmp_path}/changing.py:M\n")
    with pytest.raises(ConfigError, match="max_steps"):
        get_config(tmp_path / "c.yaml", ["Engine.max_stepz=1"])
    assert not (tmp_path / "changing.py.ran").exists()
    config_of_ranks(Namespace(config=tmp_path / "c.yaml", override=[]), 2)
    assert (tmp_path / "changing.py.ran").exists() and "SET_BY_AN_IMPORT" not in os.environ


def test_a_script_that_its_config_names_is_not_run_again(tmp_path):
    program = "from ppfleetx.config import resolve\nprint('ran')\nresolve({'Model': {'module': 'mine.py:M'}})\n"
    (tmp_path / "mine.py").write_text(program)
    assert subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path, text=True, timeout=60) == "ran\n"


class Filling(GRPOModule):
    def process_configs(self, configs):
        configs.Model.update(reward={"function": "a:b"}, vocab_size=abs(configs.Model.vocab_size))
        return super().process_configs(configs)


class Choosing(GeneralClsModule):
    def get_model(self):
        return {"ResNet": abs}[self.configs.Model.model.name]


def test_a_subclass_may_fill_in_or_redefine_a_key_that_it_uses():
    assert Filling(resolve(named(Filling, **SIZES | {"vocab_size": -8}))).model.spec.vocab_size == 8
    assert Choosing(resolve(named(Choosing, model={"name": "ResNet"}))).model is abs
    for keys, message in [({"hiden_size": 8}, "Did you mean hidden_size"), ({"num_layers": 0}, "Model.")]:
        with pytest.raises(ConfigError, match=message):
            resolve(named(Filling, **keys))


def test_a_key_is_found_in_a_class_without_source_and_behind_a_modules_name(monkeypatch):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    vars(notebook).update(CausalLMModule=CausalLMModule, helpers=sys.modules[__name__])
    cell = "class M(CausalLMModule):\n def own(self, keys): return keys['num_moe_layers'], helpers.widths_of(keys)"
    exec(cell, vars(notebook))
    notebook.M({"Model": SIZES | {"num_moe_layers": 1, "hidden_sizes": [1]}})
    with pytest.raises(ConfigError, match="Did you mean hidden_size"):
        notebook.M({"Model": SIZES | {"hiden_size": 1}})
